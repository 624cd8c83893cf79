// Stands in for CUDA's driver and runtime, so that PyTorch can allocate on a machine with no GPU.
//
// It has two devices whose memory is the host's. Copies happen at once, even in a capture, and
// kernels do nothing. Preloading it hides the runtime's functions of the same names.

#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace {

constexpr size_t kDeviceBytes = size_t(16) << 30;
constexpr int kOutOfMemory = 2;

struct Graph {
  unsigned long long id;
  std::vector<std::pair<void (*)(void *), void *>> destructors;
};

std::mutex mutex;
std::map<const void *, Graph *> &captures = *new std::map<const void *, Graph *>;
std::map<uint64_t, size_t> &sizes = *new std::map<uint64_t, size_t>;
std::map<void *, int> &files = *new std::map<void *, int>;
std::atomic<uint64_t> numbers = 16;
std::atomic<size_t> used_bytes = 0;
thread_local int device = 0;
thread_local std::vector<int> outer_devices;

Graph *capture_of(const void *stream) {
  std::lock_guard lock(mutex);
  auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

bool take(uint64_t key, size_t bytes) {
  std::lock_guard lock(mutex);
  if (bytes > kDeviceBytes - used_bytes) return false;
  used_bytes += sizes[key] = bytes;
  return true;
}

size_t give(uint64_t key) {
  std::lock_guard lock(mutex);
  auto node = sizes.extract(key);
  used_bytes -= node ? node.mapped() : 0;
  return node ? node.mapped() : 0;
}

char *reserve(size_t bytes, void *at = nullptr) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return static_cast<char *>(mmap(at, bytes, PROT_NONE, flags, -1, 0));
}

template <class T, class V>
int set(T *output, V value) {
  if (output) *output = T(value);
  return 0;
}

}  // namespace

// A function under another name in C++, which frees it from the types of CUDA's headers.
#define CALL(name, ...) \
  extern "C" int stand_in_##name(__VA_ARGS__) asm(#name); \
  int stand_in_##name(__VA_ARGS__)
#define SUCCEEDS(name) CALL(name) { return 0; }
#define FAILS(name) CALL(name) { return 801; }
#define MAKES(name) CALL(name, uint64_t *handle) { return set(handle, 16 * ++numbers); }

// Devices and contexts.
SUCCEEDS(cuInit)
CALL(cuDriverGetVersion, int *version) { return set(version, 13000); }
CALL(cudaDriverGetVersion, int *version) { return set(version, 13000); }
CALL(cuDeviceGetCount, int *count) { return set(count, 2); }
CALL(cudaGetDeviceCount, int *count) { return set(count, 2); }
CALL(cuDeviceGet, int *found, int ordinal) { return set(found, ordinal); }
CALL(cuDeviceGetAttribute, int *value) { return set(value, 1); }
CALL(cudaDeviceGetAttribute, int *value) { return set(value, 1); }
CALL(cuDeviceCanAccessPeer, int *can) { return set(can, 1); }
CALL(cudaDeviceCanAccessPeer, int *can) { return set(can, 1); }
CALL(cuDevicePrimaryCtxRetain, uint64_t *context, int ordinal) { return set(context, ordinal + 1); }
CALL(cuDevicePrimaryCtxGetState, int ordinal, int *, int *active) { return set(active, ordinal == 0); }
CALL(cuCtxGetCurrent, uint64_t *context) { return set(context, device + 1); }
CALL(cuCtxSetCurrent, uint64_t context) { return set(&device, context - 1); }
CALL(cuCtxPushCurrent_v2, uint64_t context) { return outer_devices.push_back(device), set(&device, context - 1); }
CALL(cuCtxPopCurrent_v2) { return device = outer_devices.back(), outer_devices.pop_back(), 0; }
CALL(cuCtxGetDevice, int *ordinal) { return set(ordinal, device); }
CALL(cudaGetDevice, int *ordinal) { return set(ordinal, device); }
CALL(cudaSetDevice, int ordinal) { return set(&device, ordinal); }
CALL(cudaGetDeviceProperties, cudaDeviceProp *it) {
  *it = {};
  it->totalGlobalMem = kDeviceBytes, it->major = 9, it->warpSize = 32, it->multiProcessorCount = 1;
  it->maxThreadsPerBlock = it->maxThreadsPerMultiProcessor = 1024;
  for (int &size : it->maxGridSize) size = 65535;
  return 0;
}
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuCtxEnablePeerAccess) SUCCEEDS(cudaDeviceEnablePeerAccess)
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaDeviceSynchronize)

// Streams, events and kernels.
MAKES(cuStreamCreate) MAKES(cudaStreamCreateWithPriority) MAKES(cuEventCreate) MAKES(cudaEventCreateWithFlags)
CALL(cuStreamGetId, uint64_t stream, uint64_t *id) { return set(id, stream); }
CALL(cuStreamGetCtx, void *, uint64_t *context) { return set(context, device + 1); }
CALL(cudaDeviceGetStreamPriorityRange, int *least, int *most) { return set(least, 0), set(most, -3); }
SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cuEventRecord) SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cuEventQuery)
SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaIpcGetEventHandle) MAKES(cudaIpcOpenEventHandle)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaLaunchKernel) SUCCEEDS(cudaLaunchKernel)

// Captures, which take in no other stream.
CALL(cudaStreamBeginCapture, void *stream) {
  std::lock_guard lock(mutex);
  return captures[stream] = new Graph{++numbers, {}}, 0;
}
CALL(cudaStreamEndCapture, void *stream, Graph **graph) {
  std::lock_guard lock(mutex);
  return set(graph, captures.extract(stream).mapped());
}
CALL(cuStreamIsCapturing, void *stream, int *status) { return set(status, capture_of(stream) != nullptr); }
CALL(cudaStreamIsCapturing, void *stream, int *status) { return stand_in_cuStreamIsCapturing(stream, status); }
CALL(cudaStreamGetCaptureInfo, void *stream, int *status, uint64_t *id, Graph **graph) {
  Graph *found = capture_of(stream);
  return set(status, found != nullptr), set(id, found ? found->id : 0), set(graph, found);
}
CALL(cuStreamGetCaptureInfo_v2, void *stream, int *status, uint64_t *id, Graph **graph) {
  return stand_in_cudaStreamGetCaptureInfo(stream, status, id, graph);
}
CALL(cuUserObjectCreate, Graph **object, void *data, void (*destroy)(void *)) {
  return set(object, new Graph{0, {{destroy, data}}});
}
CALL(cuGraphRetainUserObject, Graph *graph, Graph *object) { return graph->destructors.push_back(object->destructors[0]), 0; }
CALL(cudaGraphDestroy, Graph *graph) {
  for (auto [destroy, data] : graph->destructors) destroy(data);
  return 0;
}
CALL(cudaGraphGetNodes, void *, void *, size_t *count) { return set(count, 1); }
MAKES(cudaGraphInstantiateWithFlags) SUCCEEDS(cudaGraphLaunch) SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// Memory. A page or a segment is a file, so that it can be mapped twice and sent to another process.
CALL(cuMemGetInfo_v2, size_t *free, size_t *total) { return set(free, kDeviceBytes - used_bytes), set(total, kDeviceBytes); }
CALL(cudaMemGetInfo, size_t *free, size_t *total) { return stand_in_cuMemGetInfo_v2(free, total); }
CALL(cuMemGetAllocationGranularity, size_t *bytes) { return set(bytes, 2 << 20); }
CALL(cuMemAddressReserve, uint64_t *address, size_t bytes) {
  return set(address, (uint64_t(reserve(bytes + (2 << 20))) | ((2 << 20) - 1)) + 1);
}
CALL(cuMemAddressFree, void *address, size_t bytes) { return munmap(address, bytes); }
CALL(cuMemCreate, uint64_t *page, size_t bytes) {
  int file = memfd_create("page", MFD_CLOEXEC);
  if (!take(file, bytes)) return close(file), kOutOfMemory;
  return set(page, file), ftruncate(file, bytes);
}
CALL(cuMemRelease, uint64_t page) { return give(page), close(page); }
CALL(cuMemMap, void *address, size_t bytes, size_t, uint64_t page) {
  return mmap(address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, page, 0) == MAP_FAILED;
}
CALL(cuMemSetAccess, void *address, size_t bytes) { return mprotect(address, bytes, PROT_READ | PROT_WRITE); }
CALL(cuMemUnmap, void *address, size_t bytes) { return reserve(bytes, address) == MAP_FAILED; }
CALL(cuMemExportToShareableHandle, int *file, uint64_t page) { return set(file, dup(page)); }
CALL(cuMemImportFromShareableHandle, uint64_t *page, uint64_t file) { return set(page, dup(file)); }
CALL(cuMemAlloc_v2, char **address, size_t bytes) {
  uint64_t page;
  if (stand_in_cuMemCreate(&page, bytes) != 0) return kOutOfMemory;
  *address = static_cast<char *>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, page, 0));
  std::lock_guard lock(mutex);
  return files[*address] = page, 0;
}
CALL(cuMemFree_v2, void *address) {
  std::unique_lock lock(mutex);
  auto file = files.extract(address);
  lock.unlock();
  return file ? munmap(address, give(file.mapped())) | close(file.mapped()) : 0;
}
CALL(cudaIpcGetMemHandle, char *path, void *address) {
  std::lock_guard lock(mutex);
  return std::snprintf(path, CUDA_IPC_HANDLE_SIZE, "/proc/%d/fd/%d", getpid(), files.at(address)) < 0;
}
CALL(cudaIpcOpenMemHandle, void **address, cudaIpcMemHandle_t path) {
  int file = open(path.reserved, O_RDWR);
  *address = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return close(file);
}
SUCCEEDS(cudaIpcCloseMemHandle)
CALL(cudaMalloc, char **address, size_t bytes) { return stand_in_cuMemAlloc_v2(address, bytes); }
CALL(cudaFree, void *address) { return stand_in_cuMemFree_v2(address); }
CALL(cudaMemcpyAsync, void *to, const void *from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
CALL(cuMemcpyAsync, void *to, const void *from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
CALL(cuMemsetD8Async, void *to, unsigned char value, size_t bytes) { return std::memset(to, value, bytes), 0; }
SUCCEEDS(cudaMemsetAsync)
CALL(cudaPointerGetAttributes, cudaPointerAttributes *it) { return *it = {}, 0; }

// The library looks these up, and no program here needs them.
FAILS(cuDeviceGetMemPool) FAILS(cuStreamBeginCapture_v2) FAILS(cuStreamEndCapture) FAILS(cuLaunchHostFunc)
FAILS(cuStreamUpdateCaptureDependencies) FAILS(cuGraphGetNodes) FAILS(cuGraphGetRootNodes) FAILS(cuGraphNodeGetType)
FAILS(cuGraphNodeGetDependentNodes) FAILS(cuGraphHostNodeGetParams) FAILS(cuGraphDestroyNode) FAILS(cuGraphDestroy)
FAILS(cuGraphInstantiateWithFlags) FAILS(cuGraphLaunch) FAILS(cuGraphExecDestroy) FAILS(cuUserObjectRelease)
FAILS(cuMemAllocManaged) FAILS(cuMemAllocAsync) FAILS(cuMemHostAlloc) FAILS(cuMemFreeAsync) FAILS(cuMemFreeHost)
FAILS(cuMemPoolGetAttribute) FAILS(cuMemPoolSetAttribute) FAILS(cuMemPoolSetAccess) FAILS(cuMemPrefetchAsync)
FAILS(cuPointerGetAttribute) FAILS(cuIpcGetMemHandle)
FAILS(cuIpcOpenMemHandle_v2) FAILS(cuIpcCloseMemHandle) FAILS(cuMemGetAddressRange_v2)
