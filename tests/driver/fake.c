// A small libcuda, with the quirks that no GPU at hand has.
//
// Its one device's memory is the host's. Copies run at once. A host function stands for long work:
// it never runs, and keeps its stream busy until a call waits for it. One capture can be under way,
// on one stream. The tests call it from one thread at a time, so it has no locks.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef uint64_t u64;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, NOT_SUPPORTED = 801, UNKNOWN = 999 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
enum { PAGE = 2 << 20, HANDLES = 4096, NODES = 64 };

#define CALL(name, ...) int name(__VA_ARGS__)
#define SUCCEEDS(name) int name() { return 0; }
#define FAILS(name) int name() { return NOT_SUPPORTED; }

// What the tests set and read.

int fake_card_is_full, fake_host_is_full, fake_streams_run_out;
// Pages with these flags are created and mapped, and then refused access. So are all pages.
int fake_rdma_fails, fake_sharing_fails, fake_access_fails;
// Freeing device memory, or pinned memory, returns without a wait.
int fake_free_returns, fake_host_free_returns;
// So many frees are slow enough for the host functions that are queued to end meanwhile.
int fake_slow_frees;
// The device lacks the attribute with this number.
int fake_missing_attribute;
// The codes with which registering host memory, and unregistering it, fail.
int fake_register_error, fake_unregister_error;
// The next `cuMemHostAlloc` returns an address so far past a multiple of 2 MiB. Later ones return a multiple.
int fake_host_offset;

int fake_pages, fake_pages_created, fake_reservations, fake_streams, fake_events, fake_segments;
int fake_registrations, fake_last_registered_bytes;
int fake_host_functions, fake_device_waits, fake_context_waits;
int fake_last_page_has_rdma, fake_last_page_is_shareable;

// The device and its context.

static __thread u64 context, outer_context;

SUCCEEDS(cuInit) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuThreadExchangeStreamCaptureMode)
CALL(cuDriverGetVersion, int *version) { return *version = 13000, 0; }
CALL(cuGetErrorName, int code, const char **text) { return *text = "CUDA_ERROR", 0; }
CALL(cuGetErrorString, int code, const char **text) { return *text = "an error", 0; }
CALL(cuDeviceGet, int *device) { return *device = 0; }
CALL(cuDeviceGetCount, int *count) { return *count = 1, 0; }
CALL(cuDeviceGetAttribute, int *value, int attribute) { return *value = attribute != fake_missing_attribute, 0; }
CALL(cuDeviceGetPCIBusId, char *name, int length) { return strncpy(name, "FFFF:FF:1F.0", length), 0; }
CALL(cuDevicePrimaryCtxRetain, u64 *found) { return *found = 1, 0; }
CALL(cuCtxGetCurrent, u64 *found) { return *found = context, 0; }
CALL(cuCtxSetCurrent, u64 next) { return context = next, 0; }
CALL(cuCtxPushCurrent_v2, u64 next) { return outer_context = context, context = next, 0; }
CALL(cuCtxPopCurrent_v2, u64 *popped) { return context = outer_context, 0; }

// Graphs.

enum { COPY = 1, FILL = 2, HOST = 3, DESTROYED = 5, ALLOCATION = 10, FREE = 11 };

typedef struct {
  int kind;
  u64 to, from, bytes;
} Node;

typedef struct {
  Node nodes[NODES];
  size_t count;
  int references, is_spoiled;
  void (*destroy)(void *), *data;
} Graph;

static Graph *capture;
static u64 capturing_stream, capture_id;

static int is_capturing(u64 stream) { return capture && stream == capturing_stream; }
static int add(Node node) { return capture->nodes[capture->count++] = node, 0; }

static int run(Node node) {
  if (node.kind == COPY) memmove((void *)node.to, (void *)node.from, node.bytes);
  if (node.kind == FILL) memset((void *)node.to, node.from, node.bytes);
  return 0;
}

static int queue(u64 stream, Node node) { return is_capturing(stream) ? add(node) : run(node); }

CALL(cuStreamBeginCapture_v2, u64 stream) {
  capture = calloc(1, sizeof(Graph));
  return capture->references = 1, capturing_stream = stream, capture_id++, 0;
}
CALL(cuStreamEndCapture, u64 stream, Graph **graph) {
  *graph = capture->is_spoiled ? NULL : capture;
  return capture = NULL, *graph ? 0 : CAPTURE_INVALIDATED;
}
CALL(cuStreamIsCapturing, u64 stream, int *status) { return *status = is_capturing(stream), 0; }
CALL(cuStreamGetCaptureInfo_v2, u64 stream, int *status, u64 *id, Graph **graph) {
  return *status = is_capturing(stream), *id = capture_id, *graph = capture, 0;
}
CALL(cuGraphGetNodes, Graph *graph, Node **nodes, size_t *count) {
  if (nodes && *count == 0) return INVALID_VALUE;
  for (size_t index = 0; nodes && index < graph->count; index++) nodes[index] = &graph->nodes[index];
  return *count = graph->count, 0;
}
CALL(cuGraphGetRootNodes, Graph *graph, Node **first, size_t *count) {
  return *first = graph->nodes, *count = graph->count > 0, 0;
}
CALL(cuGraphNodeGetType, Node *node, int *kind) { return *kind = node->kind, 0; }
CALL(cuGraphDestroyNode, Node *node) { return node->kind = DESTROYED, 0; }
// Each of these fills in the driver's structure as an array of 64-bit words.
CALL(cuGraphHostNodeGetParams, Node *node, u64 *words) { return words[0] = node->to, words[1] = node->from, 0; }
CALL(cuGraphMemcpyNodeGetParams, Node *node, u64 *words) {
  enum { ON_HOST = 1, ON_DEVICE = 2 };
  // A driver may name either side as either kind, so the source is given as one and the target as the other.
  u64 copy[25] = {[4] = ON_DEVICE, [6] = node->from, [15] = ON_HOST, [16] = node->to, [22] = node->bytes, 1, 1};
  return memcpy(words, copy, sizeof copy), 0;
}
CALL(cuGraphMemsetNodeGetParams, Node *node, u64 *words) {
  u64 fill[5] = {node->to, 0, node->from | 1ull << 32, node->bytes, 1};
  return memcpy(words, fill, sizeof fill), 0;
}
CALL(cuGraphMemAllocNodeGetParams, Node *node, u64 *words) { return words[13] = node->bytes, words[14] = node->to, 0; }
CALL(cuGraphMemFreeNodeGetParams, Node *node, u64 *address) { return *address = node->to, 0; }
CALL(cuGraphInstantiateWithFlags, Graph **executable, Graph *graph) { return graph->references++, *executable = graph, 0; }
CALL(cuGraphLaunch, Graph *graph) {
  for (size_t index = 0; index < graph->count; index++) run(graph->nodes[index]);
  return 0;
}
CALL(cuGraphDestroy, Graph *graph) {
  if (--graph->references == 0 && graph->destroy) graph->destroy(graph->data);
  return 0;
}
CALL(cuGraphExecDestroy, Graph *graph) { return cuGraphDestroy(graph); }
CALL(cuUserObjectCreate, u64 *object, void *data, void (*destroy)(void *)) {
  return capture->destroy = destroy, capture->data = data, 0;
}
SUCCEEDS(cuGraphRetainUserObject)

// Streams, events and kernels.

static u64 last_handle = 2;
static char is_busy[HANDLES];
// For each event, the busy stream that it was recorded on.
static u64 recorded_on[HANDLES];

static void finish_all(void) { memset(is_busy, 0, sizeof is_busy); }

CALL(cuStreamCreate, u64 *stream) {
  if (fake_streams_run_out) return OUT_OF_MEMORY;
  return fake_streams++, *stream = ++last_handle, 0;
}
CALL(cuStreamDestroy_v2, u64 stream) { return fake_streams--, 0; }
CALL(cuStreamGetId, u64 stream, u64 *id) { return *id = stream, 0; }
CALL(cuStreamQuery, u64 stream) { return is_busy[stream] ? NOT_READY : 0; }
CALL(cuStreamSynchronize, u64 stream) { return is_busy[stream] = 0; }
CALL(cuCtxSynchronize, void) {
  fake_context_waits++;
  if (capture) return capture->is_spoiled = 1, CAPTURE_UNSUPPORTED;
  return finish_all(), 0;
}
CALL(cuLaunchHostFunc, u64 stream, u64 function, u64 data) {
  if (is_capturing(stream)) return add((Node){HOST, function, data});
  return fake_host_functions++, is_busy[stream] = 1, 0;
}
CALL(cuEventCreate, u64 *event) { return fake_events++, *event = ++last_handle, 0; }
CALL(cuEventDestroy_v2, u64 event) { return fake_events--, 0; }
CALL(cuEventRecord, u64 event, u64 stream) { return recorded_on[event] = is_busy[stream] ? stream : 0, 0; }
CALL(cuEventQuery, u64 event) { return cuStreamQuery(recorded_on[event]); }
SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuModuleUnload)
CALL(cuModuleLoadData, u64 *module) { return *module = 1, 0; }
CALL(cuModuleGetFunction, u64 *function) { return *function = 2, 0; }
// The one kernel is the suite's `write_bytes`.
CALL(cuLaunchKernel, u64 function, int x, int y, int z, int width, int height, int depth, int shared, u64 stream, void **values) {
  if (function != 2) return INVALID_VALUE;
  return run((Node){FILL, *(u64 *)values[0], *(uint32_t *)values[2], *(u64 *)values[1]});
}
FAILS(cuLaunchCooperativeKernel)

// Memory. A page's handle is its flags.

enum { FOR_RDMA = 1, SHAREABLE = 2 };

static u64 last_mapped;

static u64 map(u64 address, size_t bytes, int access) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return (u64)mmap((void *)address, bytes, access, flags, -1, 0);
}

CALL(cuMemGetInfo_v2, size_t *free, size_t *total) { return *total = 1 << 30, *free = fake_card_is_full ? 0 : *total, 0; }
CALL(cuMemGetAllocationGranularity, size_t *bytes) { return *bytes = PAGE, 0; }
CALL(cuMemAddressReserve, u64 *address, size_t bytes) {
  return fake_reservations++, *address = (map(0, bytes + PAGE, PROT_NONE) | (PAGE - 1)) + 1, 0;
}
CALL(cuMemAddressFree, void *address, size_t bytes) { return fake_reservations--, munmap(address, bytes); }
CALL(cuMemCreate, u64 *page, size_t bytes, const unsigned char *properties) {
  if (fake_card_is_full) return OUT_OF_MEMORY;
  fake_last_page_is_shareable = properties[4], fake_last_page_has_rdma = properties[25];
  *page = fake_last_page_has_rdma * FOR_RDMA | fake_last_page_is_shareable * SHAREABLE;
  return fake_pages++, fake_pages_created++, 0;
}
CALL(cuMemRelease, u64 page) { return fake_pages--, 0; }
CALL(cuMemMap, u64 address, size_t bytes, size_t offset, u64 page) { return last_mapped = page, 0; }
CALL(cuMemSetAccess, void *address, size_t bytes) {
  if (fake_access_fails || last_mapped & (fake_rdma_fails * FOR_RDMA | fake_sharing_fails * SHAREABLE)) return UNKNOWN;
  return mprotect(address, bytes, PROT_READ | PROT_WRITE);
}
CALL(cuMemUnmap, u64 address, size_t bytes) { return map(address, bytes, PROT_NONE) != address; }

static int allocate(u64 *address, size_t bytes, int is_full) {
  if (is_full) return OUT_OF_MEMORY;
  return fake_segments++, *address = map(0, bytes, PROT_READ | PROT_WRITE), 0;
}

static int release(int waits) {
  if (waits) fake_device_waits++;
  if (waits || fake_slow_frees-- > 0) finish_all();
  return fake_segments--, 0;
}

CALL(cuMemAlloc_v2, u64 *address, size_t bytes) { return allocate(address, bytes, fake_card_is_full); }
CALL(cuMemFree_v2, u64 address) { return release(!fake_free_returns); }
CALL(cuMemAllocAsync, u64 *address, size_t bytes, u64 stream) {
  int code = allocate(address, bytes, fake_card_is_full);
  return code ? code : queue(stream, (Node){ALLOCATION, *address, 0, bytes});
}
CALL(cuMemFreeAsync, u64 address, u64 stream) { return fake_segments--, queue(stream, (Node){FREE, address}); }

// Pinned memory. Each kind has a table of its addresses, so that a free of the wrong kind fails.

static u64 host_allocations[HANDLES], registrations[HANDLES];

// Replaces one entry of a table, in which zero marks a free entry. Says whether there was such an entry.
static int replace(u64 *table, u64 old, u64 new) {
  for (int index = 0; index < HANDLES; index++)
    if (table[index] == old) return table[index] = new, 1;
  return 0;
}

static int is_resident(u64 address, size_t bytes) {
  unsigned char page;
  for (size_t offset = 0; offset < bytes; offset += getpagesize())
    if (mincore((void *)(address + offset), 1, &page) || !(page & 1)) return 0;
  return 1;
}

CALL(cuMemHostAlloc, u64 *address, size_t bytes) {
  if (allocate(address, bytes + 2 * PAGE, fake_host_is_full)) return OUT_OF_MEMORY;
  *address = (*address | (PAGE - 1)) + 1 + fake_host_offset, fake_host_offset = 0;
  return replace(host_allocations, 0, *address), 0;
}
CALL(cuMemFreeHost, u64 address) { return replace(host_allocations, address, 0) ? release(!fake_host_free_returns) : INVALID_VALUE; }
// A real driver also takes other flags, and pages that have not been touched. The library should pass neither.
CALL(cuMemHostRegister_v2, u64 address, size_t bytes, int flags) {
  enum { PORTABLE_AND_MAPPED = 3 };
  if (flags != PORTABLE_AND_MAPPED || !is_resident(address, bytes)) return INVALID_VALUE;
  if (fake_host_is_full) return OUT_OF_MEMORY;
  if (fake_register_error) return fake_register_error;
  return replace(registrations, 0, address), fake_registrations++, fake_last_registered_bytes = bytes, 0;
}
CALL(cuMemHostUnregister, u64 address) {
  if (fake_unregister_error) return fake_unregister_error;
  if (!is_resident(address, 1) || !replace(registrations, address, 0)) return INVALID_VALUE;
  return fake_registrations--, 0;
}

// Copies and fills.

CALL(cuMemsetD8Async, u64 to, unsigned char value, size_t bytes, u64 stream) { return queue(stream, (Node){FILL, to, value, bytes}); }
CALL(cuMemcpyAsync, u64 to, u64 from, size_t bytes, u64 stream) { return queue(stream, (Node){COPY, to, from, bytes}); }
CALL(cuMemcpyDtoHAsync_v2, u64 to, u64 from, size_t bytes, u64 stream) { return cuMemcpyAsync(to, from, bytes, stream); }
CALL(cuMemcpyHtoDAsync_v2, u64 to, u64 from, size_t bytes, u64 stream) { return cuMemcpyAsync(to, from, bytes, stream); }
CALL(cuMemcpyDtoDAsync_v2, u64 to, u64 from, size_t bytes, u64 stream) { return cuMemcpyAsync(to, from, bytes, stream); }

// The library looks these up, and no test here needs them.
FAILS(cuCtxEnablePeerAccess) FAILS(cuDeviceCanAccessPeer) FAILS(cuDeviceGetMemPool)
FAILS(cuStreamUpdateCaptureDependencies) FAILS(cuGraphNodeGetDependentNodes) FAILS(cuGraphChildGraphNodeGetGraph)
FAILS(cuUserObjectRelease) FAILS(cuMemAllocManaged) FAILS(cuMemPoolGetAttribute) FAILS(cuMemPoolSetAttribute)
FAILS(cuMemPoolSetAccess) FAILS(cuMemPrefetchAsync) FAILS(cuPointerGetAttribute) FAILS(cuIpcGetMemHandle)
FAILS(cuIpcOpenMemHandle_v2) FAILS(cuIpcCloseMemHandle) FAILS(cuMemGetAddressRange_v2)
