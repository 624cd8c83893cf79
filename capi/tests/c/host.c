/* Calls every function of the installed library on host memory. It compiles as C and as C++. */
#include <cupool.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                              \
  do {                                                                \
    if (!(condition)) {                                               \
      fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      exit(1);                                                        \
    }                                                                 \
  } while (0)
#define OK(call) CHECK((call) == CUPOOL_OK)

enum { MIB = 1 << 20, BUDGET = 64 * MIB, THREADS = 4, BLOCKS = 200 };

static cupool_stream label(size_t number) { return (cupool_stream)(0x1000 + 16 * number); }

static cupool_pool *make_pool(void) {
  cupool_config config;
  memset(&config, 0, sizeof config);
  config.name = "from C";
  config.memory = CUPOOL_MEMORY_HOST;
  config.flags = CUPOOL_CANNOT_GROW;
  config.initial_bytes = BUDGET;
  cupool_pool *pool;
  OK(cupool_create(&pool, &config, NULL, 0));
  return pool;
}

static void misuse_is_harmless(cupool_pool *pool) {
  void *block, *huge;
  char why[2048];
  OK(cupool_malloc(pool, &block, 1000, NULL));
  CHECK(cupool_free(pool, (char *)block + 256) == CUPOOL_ERROR_UNKNOWN_ADDRESS);
  CHECK(cupool_free(pool, &block) == CUPOOL_ERROR_UNKNOWN_ADDRESS);
  OK(cupool_free(pool, block));
  CHECK(cupool_free(pool, block) == CUPOOL_ERROR_UNKNOWN_ADDRESS);

  CHECK(cupool_malloc(pool, &huge, BUDGET + 1, NULL) == CUPOOL_ERROR_OUT_OF_MEMORY && !huge);
  size_t length = cupool_last_error(pool, why, sizeof why);
  CHECK(length == strlen(why) && strstr(why, "from C"));
  CHECK(strstr(cupool_error_string(CUPOOL_ERROR_OUT_OF_MEMORY), "out of memory"));
}

typedef struct {
  cupool_pool *pool;
  size_t number;
  void *blocks[BLOCKS];
} worker;

static void *fill_blocks(void *argument) {
  worker *self = (worker *)argument;
  for (size_t i = 0; i < BLOCKS; i++) {
    OK(cupool_malloc(self->pool, &self->blocks[i], 1 + 100 * i, label(self->number)));
    memset(self->blocks[i], (int)self->number, 1 + 100 * i);
  }
  OK(cupool_release(self->pool));
  return NULL;
}

static void threads_allocate_and_another_frees(cupool_pool *pool) {
  worker workers[THREADS];
  pthread_t threads[THREADS];
  for (size_t t = 0; t < THREADS; t++) {
    workers[t].pool = pool;
    workers[t].number = t;
    OK(cupool_retain(pool));
    CHECK(pthread_create(&threads[t], NULL, fill_blocks, &workers[t]) == 0);
  }
  for (size_t t = 0; t < THREADS; t++) {
    CHECK(pthread_join(threads[t], NULL) == 0);
    for (size_t i = 0; i < BLOCKS; i++) {
      unsigned char *block = (unsigned char *)workers[t].blocks[i];
      CHECK(block[0] == t && block[100 * i] == t);
      OK(cupool_record_stream(pool, block, NULL));
      OK(cupool_free_on_stream(pool, block, label(t)));
    }
    OK(cupool_forget_stream(pool, label(t)));
  }
}

static void a_reservation_is_kept_for_its_stream(cupool_pool *pool) {
  void *block;
  size_t free_bytes, total_bytes;
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  OK(cupool_register_stream(pool, NULL, MIB));
  OK(cupool_stream_mem_info(pool, (cupool_stream)0x2, &free_bytes, &total_bytes));
  CHECK(total_bytes >= MIB);
  OK(cupool_forget_stream(pool, NULL));
#endif
  OK(cupool_register_stream(pool, label(0), BUDGET / 2));
  OK(cupool_stream_mem_info(pool, label(0), &free_bytes, &total_bytes));
  CHECK(free_bytes >= BUDGET / 2 && total_bytes == free_bytes);
  CHECK(cupool_malloc(pool, &block, BUDGET / 2 + 1, label(1)) == CUPOOL_ERROR_OUT_OF_MEMORY);

  cupool_group *group;
  OK(cupool_group_create(pool, &group));
  OK(cupool_group_begin(group, label(0)));
  OK(cupool_malloc_wait(pool, &block, BUDGET / 2, label(0), 0));
  OK(cupool_group_end(group, label(0)));
  OK(cupool_group_release(group));
  OK(cupool_free(pool, block));
  OK(cupool_forget_stream(pool, label(0)));
}

static void host_memory_cannot_sleep(cupool_pool *pool) {
  char keep[256];
  size_t needed_bytes = 1;
  CHECK(cupool_sleep(pool, keep, sizeof keep, &needed_bytes) == CUPOOL_ERROR_INVALID_ARGUMENT);
  CHECK(needed_bytes == 0);
  CHECK(cupool_sleep(pool, NULL, 0, NULL) == CUPOOL_ERROR_INVALID_ARGUMENT);
  CHECK(cupool_sleep_to_backup(pool) == CUPOOL_ERROR_INVALID_ARGUMENT);
  CHECK(cupool_switch(pool, NULL, CUPOOL_DISCARD) == CUPOOL_ERROR_INVALID_ARGUMENT);
  OK(cupool_begin_wake(pool));
  OK(cupool_wait_for_contents(pool, NULL, NULL));
  OK(cupool_wake(pool));
  CHECK(strstr(cupool_error_string(CUPOOL_ERROR_ASLEEP), "asleep"));
}

static int evict(void *user, cupool_pool *child, size_t bytes) {
  void **cached = (void **)user;
  CHECK(bytes > 0);
  if (!*cached) return 0;
  OK(cupool_free(child, *cached));
  *cached = NULL;
  return 1;
}

static size_t available(cupool_pool *pool) {
  size_t bytes;
  OK(cupool_available_bytes(pool, &bytes));
  return bytes;
}

static void memory_follows_the_load_between_children(cupool_pool *pool) {
  void *cached = NULL, *block;
  cupool_pool *cache, *model;
  cupool_child_config config;
  memset(&config, 0, sizeof config);
  config.name = "model";
  config.floor_bytes = 16 * MIB;
  config.budget_bytes = 32 * MIB;
  OK(cupool_create_child(pool, &model, &config));
  memset(&config, 0, sizeof config);
  config.on_recall = evict;
  config.user = &cached;
  OK(cupool_create_child(pool, &cache, &config));
  CHECK(available(model) == 32 * MIB && available(cache) == 48 * MIB);

  OK(cupool_malloc(cache, &cached, 48 * MIB, NULL));
  CHECK(cupool_malloc(cache, &block, MIB, NULL) == CUPOOL_ERROR_OUT_OF_MEMORY);
  OK(cupool_malloc(model, &block, 16 * MIB, NULL));
  CHECK(cached);
  OK(cupool_malloc(model, &block, 16 * MIB, NULL));
  CHECK(!cached && available(model) == 0);

  OK(cupool_set_budget(model, 48 * MIB));
  OK(cupool_set_floor(model, 40 * MIB));
  CHECK(available(model) == 16 * MIB && available(cache) == 24 * MIB);
  OK(cupool_release(cache));
  OK(cupool_release(model));
}

static void a_child_outlives_its_parents_handle_and_uses_ready_memory(void) {
  void *block;
  cupool_pool *parent, *child;
  cupool_config config;
  memset(&config, 0, sizeof config);
  config.memory = CUPOOL_MEMORY_HOST;
  config.budget_bytes = BUDGET;
  OK(cupool_create(&parent, &config, NULL, 0));
  OK(cupool_create_child(parent, &child, NULL));
  OK(cupool_release(parent));
  CHECK(cupool_malloc_ready(child, &block, MIB, NULL) == CUPOOL_ERROR_NOT_READY && !block);
  OK(cupool_keep_ready(child, MIB));
  OK(cupool_malloc_ready(child, &block, MIB, NULL));
  memset(block, 1, MIB);
  OK(cupool_release(child));
}

static void nothing_was_lost(cupool_pool *pool) {
  void *all;
  size_t free_bytes, total_bytes;
  cupool_stats stats;
  OK(cupool_trim(pool, 0));
  OK(cupool_malloc(pool, &all, BUDGET, NULL));
  OK(cupool_reset_peaks(pool));
  OK(cupool_mem_info(pool, &free_bytes, &total_bytes));
  CHECK(free_bytes == 0 && total_bytes == BUDGET);
  OK(cupool_get_stats(pool, &stats));
  CHECK(stats.allocations == stats.frees + 1 && stats.peak_allocated_bytes == BUDGET);

  char dump[4096] = "";
  FILE *file = tmpfile();
  OK(cupool_dump(pool, file));
  rewind(file);
  CHECK(fread(dump, 1, sizeof dump - 1, file) > 0 && strstr(dump, "from C"));
  CHECK(strstr(dump, "Live, stream"));
  fclose(file);

  FILE *read_only = fopen("/dev/null", "r");
  CHECK(cupool_dump(pool, read_only) == CUPOOL_ERROR_IO);
  fclose(read_only);
}

int main(void) {
  CHECK(cupool_version() == CUPOOL_VERSION);
  cupool_pool *pool = make_pool();
  misuse_is_harmless(pool);
  threads_allocate_and_another_frees(pool);
  a_reservation_is_kept_for_its_stream(pool);
  host_memory_cannot_sleep(pool);
  memory_follows_the_load_between_children(pool);
  a_child_outlives_its_parents_handle_and_uses_ready_memory();
  nothing_was_lost(pool);
  OK(cupool_release(pool));
  puts("ok");
  return 0;
}
