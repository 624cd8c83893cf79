/* cupool: a stream-ordered GPU memory pool. docs/c.md is the manual. */

#ifndef CUPOOL_H
#define CUPOOL_H

/* Generated from capi/src by capi/generate-header. Edit the Rust, not this file. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/* The type behind cudaStream_t and CUstream, so that no CUDA header is needed. */
struct CUstream_st;

/**
 * This header's version: 10000 * major + 100 * minor + patch.
 */
#define CUPOOL_VERSION 200

/**
 * Device memory, in pages that the pool can move to mend fragmentation.
 */
#define CUPOOL_MEMORY_DEVICE 0

/**
 * Device memory from `cuMemAlloc`, for libraries that refuse virtual-memory addresses.
 */
#define CUPOOL_MEMORY_DEVICE_PLAIN 1

/**
 * Managed memory.
 */
#define CUPOOL_MEMORY_MANAGED 2

/**
 * Page-locked host memory.
 */
#define CUPOOL_MEMORY_PINNED 3

/**
 * Ordinary host memory. It needs no GPU or driver, and streams are only labels.
 */
#define CUPOOL_MEMORY_HOST 4

/**
 * Take all the memory at creation, and never ask the driver for more. Any size will do.
 */
#define CUPOOL_CANNOT_GROW 1

/**
 * Never take memory from another stream, so that the pool makes no stream wait for another.
 */
#define CUPOOL_CANNOT_STEAL 2

/**
 * Make pages that can be exported as file descriptors, as NCCL, UCX and NIXL need to register them
 * with other processes. It needs `CUPOOL_MEMORY_DEVICE`.
 */
#define CUPOOL_SHAREABLE 4

/**
 * For a switch or a family's sleep: keep no contents, so that they read as zeros after the wake.
 */
#define CUPOOL_DISCARD 1

/**
 * How a call ended. `cupool_last_error` has the details of a failure.
 */
typedef enum cupool_status {
  /**
   * The call succeeded.
   */
  CUPOOL_OK = 0,
  /**
   * A driver call failed, or there is no usable driver.
   */
  CUPOOL_ERROR_CUDA = 1,
  /**
   * A null pointer, an impossible setting, or a stream that the pool cannot serve.
   */
  CUPOOL_ERROR_INVALID_ARGUMENT = 2,
  /**
   * The address is not the start of a live allocation of this pool. Nothing has changed.
   */
  CUPOOL_ERROR_UNKNOWN_ADDRESS = 3,
  /**
   * The budget or the device has no room for the request.
   */
  CUPOOL_ERROR_OUT_OF_MEMORY = 4,
  /**
   * Enough memory is free, but queued work still uses it. See `cupool_malloc_wait`.
   */
  CUPOOL_ERROR_PENDING = 5,
  /**
   * A fixed capacity, such as `max_allocations` or `max_streams`, is used up.
   */
  CUPOOL_ERROR_CAPACITY = 6,
  /**
   * A stream capture forbids the call, or a graph outlives its pool.
   */
  CUPOOL_ERROR_CAPTURE = 7,
  /**
   * The caller's file could not be written.
   */
  CUPOOL_ERROR_IO = 8,
  /**
   * A fault in cupool.
   */
  CUPOOL_ERROR_INTERNAL = 9,
  /**
   * The pool is asleep. See `cupool_wake`.
   */
  CUPOOL_ERROR_ASLEEP = 10,
  /**
   * `cupool_malloc_ready` would have had to ask the driver for memory. `cupool_malloc` may succeed.
   */
  CUPOOL_ERROR_NOT_READY = 11,
} cupool_status;

/**
 * CUDA graphs that share scratch memory. Their replays must never overlap.
 */
typedef struct cupool_group cupool_group;

/**
 * A pool. Any number of threads may use it at once.
 */
typedef struct cupool_pool cupool_pool;

/**
 * Asks a child that is above its floor to free about `bytes`, for another pool of its family. It returns
 * nonzero if it has freed something, and is then called again if the other pool is still short.
 *
 * It runs inside the call that is short, on that call's thread, and for one child on one thread at a time.
 * Of this library it may call only `cupool_free`. It must not block on a lock that a thread may hold while it
 * calls this library: try the lock, and return zero if it is taken.
 */
typedef int (*cupool_recall_callback)(void *user, struct cupool_pool *child, size_t bytes);

/**
 * The settings of a child pool. Start from `cupool_child_config c = {0};`.
 */
typedef struct cupool_child_config {
  /**
   * The name in messages and dumps, or null. It is copied.
   */
  const char *name;
  /**
   * What the child can always have. With zero it is promised nothing, and borrows all that it uses.
   */
  size_t floor_bytes;
  /**
   * The most that it may hold. Zero means its parent's budget.
   */
  size_t budget_bytes;
  /**
   * When the family is short, children with a lower order give memory up first.
   */
  int32_t recall_order;
  /**
   * Asked to free allocations when the family's free memory is too little. It may be null.
   */
  cupool_recall_callback on_recall;
  /**
   * Passed to `on_recall`. It must stay valid until the child's last `cupool_release` has returned.
   */
  void *user;
} cupool_child_config;

/**
 * A `cudaStream_t` or `CUstream` of the pool's device. Null, `cudaStreamLegacy` and
 * `cudaStreamPerThread` name the streams of its primary context, and are refused while another
 * context of that device, such as a green one, is current.
 */
typedef struct CUstream_st *cupool_stream;

/**
 * A pool's figures. While other threads allocate, they may be of slightly different moments.
 */
typedef struct cupool_stats {
  /**
   * The most memory that the pool may hold.
   */
  uint64_t budget_bytes;
  /**
   * Memory held from the driver. A sleeping pool has none.
   */
  uint64_t reserved_bytes;
  /**
   * Live allocations, as rounded up.
   */
  uint64_t allocated_bytes;
  /**
   * Live allocations, as requested.
   */
  uint64_t requested_bytes;
  /**
   * Freed memory that waits for queued work.
   */
  uint64_t pending_bytes;
  /**
   * Memory that CUDA graphs hold.
   */
  uint64_t graph_bytes;
  /**
   * The peak of `reserved_bytes`.
   */
  uint64_t peak_reserved_bytes;
  /**
   * The peak of `allocated_bytes`. With several streams it is the sum of their peaks.
   */
  uint64_t peak_allocated_bytes;
  /**
   * Allocations so far.
   */
  uint64_t allocations;
  /**
   * Frees so far.
   */
  uint64_t frees;
  /**
   * Times that the pool has taken memory from the driver.
   */
  uint64_t growths;
  /**
   * Allocations that failed.
   */
  uint64_t failures;
} cupool_stats;

/**
 * The settings of a pool. Zero is each field's default: start from `cupool_config c = {0};`.
 */
typedef struct cupool_config {
  /**
   * The name in messages and dumps, or null. It is copied.
   */
  const char *name;
  /**
   * The device's ordinal. The pool works in its primary context, as the CUDA runtime does.
   */
  int device;
  /**
   * One of `CUPOOL_MEMORY_*`.
   */
  uint32_t memory;
  /**
   * `CUPOOL_CANNOT_GROW`, `CUPOOL_CANNOT_STEAL` and `CUPOOL_SHAREABLE`, or'ed together.
   */
  uint32_t flags;
  /**
   * Room for this many live allocations. The default is 250,000.
   */
  uint32_t max_allocations;
  /**
   * The most streams registered at once. The default is 256.
   */
  uint32_t max_streams;
  /**
   * The most live CUDA graphs that use the pool. The default is 8,192.
   */
  uint32_t max_graphs;
  /**
   * Memory to take at creation.
   */
  size_t initial_bytes;
  /**
   * The most memory that the pool may hold. The default is all of the device, or with
   * `CUPOOL_CANNOT_GROW`, `initial_bytes`.
   */
  size_t budget_bytes;
  /**
   * The budget as a share of the device's memory, up to 1. Set this or `budget_bytes`.
   */
  double budget_fraction;
} cupool_config;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Makes a pool that shares `parent`'s memory. It can always have its floor, and up to its budget it borrows
 * what the family has free. The floors of a pool's children must fit in that pool, and their budgets need not.
 *
 * The child has one reference, holds one to `parent`, and takes its other settings from `parent`. A null
 * `config` means the defaults. After a failure `*child` is null, and `parent`'s last error has the cause.
 */
enum cupool_status cupool_create_child(const struct cupool_pool *parent,
                                       struct cupool_pool **child,
                                       const struct cupool_child_config *config);

/**
 * Changes a child's floor. A higher one takes memory from the family, as an allocation would. It gives
 * `CUPOOL_ERROR_INVALID_ARGUMENT` above the child's budget, and `CUPOOL_ERROR_OUT_OF_MEMORY` if the family has
 * too little. The floor is then as it was.
 */
enum cupool_status cupool_set_floor(const struct cupool_pool *child,
                                    size_t bytes);

/**
 * Changes a child's budget, and lowers its floor to that if need be. It gives `CUPOOL_ERROR_INVALID_ARGUMENT`
 * for zero, below what the child has in use, and above the budget of the family's root. Nothing then changes.
 */
enum cupool_status cupool_set_budget(const struct cupool_pool *child,
                                     size_t bytes);

/**
 * The library's version, to compare with `CUPOOL_VERSION`.
 */
uint32_t cupool_version(void);

/**
 * A constant description of a status. Never null.
 */
const char *cupool_error_string(int status);

/**
 * Writes the cause of the pool's latest failure, on any thread, and returns its length, as
 * `snprintf` does. It is empty if no call has failed.
 */
size_t cupool_last_error(const struct cupool_pool *pool, char *message, size_t message_capacity);

/**
 * Reports the memory that the pool holds, and how much of it is free. What the children of a pool that
 * cannot grow have of its memory is not free.
 */
enum cupool_status cupool_mem_info(const struct cupool_pool *pool,
                                   size_t *free_bytes,
                                   size_t *total_bytes);

/**
 * Reports the part of the pool that `stream` holds, and how much of it is free.
 */
enum cupool_status cupool_stream_mem_info(const struct cupool_pool *pool,
                                          cupool_stream stream,
                                          size_t *free_bytes,
                                          size_t *total_bytes);

/**
 * Reports how many more bytes the pool could serve: its free memory, its unspent budget as far as the device
 * has room, and what its family has free above the floors. They may be in pieces.
 */
enum cupool_status cupool_available_bytes(const struct cupool_pool *pool,
                                          size_t *bytes);

/**
 * Reads the pool's figures.
 */
enum cupool_status cupool_get_stats(const struct cupool_pool *pool, struct cupool_stats *stats);

/**
 * Lowers each peak to its present value.
 */
enum cupool_status cupool_reset_peaks(const struct cupool_pool *pool);

/**
 * Writes the pool's figures to `file`, and then each block with its state and stream.
 */
enum cupool_status cupool_dump(const struct cupool_pool *pool, FILE *file);

/**
 * Makes a pool with one reference. A null `config` means the defaults. After a failure `*pool` is
 * null and `message`, unless null, has the cause, cut to `message_capacity` bytes.
 */
enum cupool_status cupool_create(struct cupool_pool **pool,
                                 const struct cupool_config *config,
                                 char *message,
                                 size_t message_capacity);

/**
 * Adds a reference.
 */
enum cupool_status cupool_retain(const struct cupool_pool *pool);

/**
 * Drops a reference. The last one frees what is still allocated, waits for the work queued on that
 * memory, and gives all of it back to the driver. The handle is then gone, even after an error.
 * For a child, any release first waits for a running `on_recall`.
 */
enum cupool_status cupool_release(const struct cupool_pool *pool);

/**
 * Allocates `bytes`, aligned to 256, for work queued on `stream` from now on. A stream not seen
 * before is registered. Managed, pinned and host memory is also ready for the host at once.
 * `*address` is null after a failure, and for zero bytes.
 */
enum cupool_status cupool_malloc(const struct cupool_pool *pool,
                                 void **address,
                                 size_t bytes,
                                 cupool_stream stream);

/**
 * Like `cupool_malloc`, but waits up to `timeout_ms` where that gives `CUPOOL_ERROR_PENDING`.
 */
enum cupool_status cupool_malloc_wait(const struct cupool_pool *pool,
                                      void **address,
                                      size_t bytes,
                                      cupool_stream stream,
                                      uint32_t timeout_ms);

/**
 * Like `cupool_malloc`, from memory that the pool or its family has mapped already. It never asks the driver
 * for memory and calls no `on_recall`. It gives `CUPOOL_ERROR_NOT_READY` where the pool would have to grow.
 */
enum cupool_status cupool_malloc_ready(const struct cupool_pool *pool,
                                       void **address,
                                       size_t bytes,
                                       cupool_stream stream);

/**
 * Gets a free run of `bytes` into the pool, unless it has one, so that `cupool_malloc_ready` can serve as
 * much here or in a child. It is meant for a housekeeping thread.
 */
enum cupool_status cupool_keep_ready(const struct cupool_pool *pool,
                                     size_t bytes);

/**
 * Frees an allocation, from any thread, with no driver call. Work already queued on its own
 * stream, and on those given to `cupool_record_stream`, may still use it. Null is ignored.
 */
enum cupool_status cupool_free(const struct cupool_pool *pool, void *address);

/**
 * `cupool_record_stream`, then `cupool_free`. After a failure the allocation is still live. A
 * sleeping pool has no work to wait for, and just frees it.
 */
enum cupool_status cupool_free_on_stream(const struct cupool_pool *pool,
                                         void *address,
                                         cupool_stream stream);

/**
 * Says that `stream` uses an allocation too, so that it is reused only after all the work queued
 * there before its free. If `stream` is capturing, the graph holds the memory for as long as it
 * exists. Ordering the streams against each other is the caller's job. Null is ignored.
 */
enum cupool_status cupool_record_stream(const struct cupool_pool *pool,
                                        void *address,
                                        cupool_stream stream);

/**
 * Gives free memory back to the driver, until the pool holds `keep_bytes` or has no more to give.
 */
enum cupool_status cupool_trim(const struct cupool_pool *pool, size_t keep_bytes);

/**
 * Waits for the device, and gives all the pool's memory back to the driver. Its allocations and
 * graphs keep their addresses, and no work may use them until `cupool_wake` has succeeded.
 *
 * The contents go to the `keep_bytes` of host memory at `keep`, which should be pinned, and is the
 * pool's until it is awake or gone. With null and zero they are discarded, and read as zeros later.
 * The pool's `reserved_bytes` are always enough. Too few give `CUPOOL_ERROR_INVALID_ARGUMENT`, leave
 * the pool awake, and set `*needed_bytes`, which is otherwise zero. `needed_bytes` may be null.
 *
 * After `CUPOOL_ERROR_CUDA` the pool may be asleep all the same, so wake it before reusing `keep`.
 */
enum cupool_status cupool_sleep(const struct cupool_pool *pool,
                                void *keep,
                                size_t keep_bytes,
                                size_t *needed_bytes);

/**
 * Like `cupool_sleep`, with the contents in a backup that the pool pins itself, and keeps until
 * `cupool_drop_backup` or its last release. Later sleeps copy out only what has changed.
 */
enum cupool_status cupool_sleep_to_backup(const struct cupool_pool *pool);

/**
 * Pins the pool's backup now, large enough for what is in use, so that the first sleep or switch need not.
 */
enum cupool_status cupool_keep_backup(const struct cupool_pool *pool);

/**
 * Gives the backup's pinned memory back, if the pool has one. A sleeping pool gives `CUPOOL_ERROR_ASLEEP`.
 */
enum cupool_status cupool_drop_backup(const struct cupool_pool *pool);

/**
 * Takes new memory for a sleeping pool's addresses, and returns once the contents are back. After a
 * failure, such as `CUPOOL_ERROR_OUT_OF_MEMORY` on a full device, the pool is still asleep, has lost
 * nothing, and can be woken later. A pool that is awake stays so.
 *
 * After `cupool_begin_wake` or `cupool_begin_switch`, it finishes that wake.
 */
enum cupool_status cupool_wake(const struct cupool_pool *pool);

/**
 * Like `cupool_wake`, but returns once the copies are queued. New allocations can be used at once. Until
 * `cupool_wake` has finished the wake, a stream may use an older one only after `cupool_wait_for_contents`,
 * and the memory that was given to `cupool_sleep` is still the pool's. While a graph holds memory of the pool,
 * this call waits for the copies.
 */
enum cupool_status cupool_begin_wake(const struct cupool_pool *pool);

/**
 * Has `stream` wait on the GPU until the contents of one allocation are back. It does nothing once the wake
 * has been finished, and gives `CUPOOL_ERROR_ASLEEP` before it has begun. Null is ignored.
 */
enum cupool_status cupool_wait_for_contents(const struct cupool_pool *pool,
                                            void *address,
                                            cupool_stream stream);

/**
 * Puts `pool` to sleep as `cupool_sleep_to_backup` does, and wakes `next`, with copies both ways at once.
 * `flags` is zero or `CUPOOL_DISCARD`. `pool` may be asleep already. An error is recorded on `pool`.
 *
 * If the two are children of one parent, `pool` gives up only the memory that `next` needs. Otherwise neither
 * may have a parent, and it gives up all. A failure may leave `pool` asleep, but loses nothing that was to be
 * kept, and the call can be made again.
 */
enum cupool_status cupool_switch(const struct cupool_pool *pool,
                                 const struct cupool_pool *next,
                                 uint32_t flags);

/**
 * Like `cupool_switch`, but returns once the copies are queued, and leaves `next` as `cupool_begin_wake` does.
 */
enum cupool_status cupool_begin_switch(const struct cupool_pool *pool,
                                       const struct cupool_pool *next,
                                       uint32_t flags);

/**
 * Puts a pool and all its descendants to sleep, with their contents in memory that the library pins. `flags`
 * is zero or `CUPOOL_DISCARD`.
 */
enum cupool_status cupool_sleep_family(const struct cupool_pool *pool,
                                       uint32_t flags);

/**
 * Wakes `pool` and what `cupool_sleep_family` put to sleep, and returns once their contents are back. The
 * pinned memory goes back to the system, but for the backups that some of them keep.
 */
enum cupool_status cupool_wake_family(const struct cupool_pool *pool);

/**
 * Registers `stream` ahead of its first allocation, which then needs no host memory, and sets
 * aside `reserve_bytes` that no other stream may take. A second call replaces the reservation.
 */
enum cupool_status cupool_register_stream(const struct cupool_pool *pool,
                                          cupool_stream stream,
                                          size_t reserve_bytes);

/**
 * Call this before destroying a stream that the pool has seen: the driver gives its handle to the
 * next new stream. Its allocations stay valid. A stream that is not registered is ignored.
 */
enum cupool_status cupool_forget_stream(const struct cupool_pool *pool, cupool_stream stream);

/**
 * Makes a graph group. It holds a reference to `pool` until `cupool_group_release`.
 */
enum cupool_status cupool_group_create(const struct cupool_pool *pool, struct cupool_group **group);

/**
 * Until `cupool_group_end`, what `stream` allocates while it captures comes from `group`.
 */
enum cupool_status cupool_group_begin(const struct cupool_group *group, cupool_stream stream);

/**
 * Ends `cupool_group_begin`.
 */
enum cupool_status cupool_group_end(const struct cupool_group *group, cupool_stream stream);

/**
 * Gives up the handle. The group's memory returns when its graphs are destroyed and idle.
 */
enum cupool_status cupool_group_release(struct cupool_group *group);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUPOOL_H */

/* With `nvcc --default-stream per-thread` the null stream is the calling thread's own. */
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) && !defined(CUPOOL_PER_THREAD_NULL_STREAM)
#define CUPOOL_PER_THREAD_NULL_STREAM
static inline cupool_stream cupool_own_stream(cupool_stream stream) {
  return stream ? stream : (cupool_stream)0x2;
}
#define cupool_malloc(p, a, n, s) cupool_malloc(p, a, n, cupool_own_stream(s))
#define cupool_malloc_wait(p, a, n, s, t) cupool_malloc_wait(p, a, n, cupool_own_stream(s), t)
#define cupool_malloc_ready(p, a, n, s) cupool_malloc_ready(p, a, n, cupool_own_stream(s))
#define cupool_free_on_stream(p, a, s) cupool_free_on_stream(p, a, cupool_own_stream(s))
#define cupool_record_stream(p, a, s) cupool_record_stream(p, a, cupool_own_stream(s))
#define cupool_wait_for_contents(p, a, s) cupool_wait_for_contents(p, a, cupool_own_stream(s))
#define cupool_register_stream(p, s, n) cupool_register_stream(p, cupool_own_stream(s), n)
#define cupool_forget_stream(p, s) cupool_forget_stream(p, cupool_own_stream(s))
#define cupool_stream_mem_info(p, s, f, t) cupool_stream_mem_info(p, cupool_own_stream(s), f, t)
#define cupool_group_begin(g, s) cupool_group_begin(g, cupool_own_stream(s))
#define cupool_group_end(g, s) cupool_group_end(g, cupool_own_stream(s))
#endif
