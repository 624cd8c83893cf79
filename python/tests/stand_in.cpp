// Stands in for CUDA's driver and runtime, so that PyTorch can allocate on a machine with no GPU.
//
// It has two devices whose memory is the host's. They are peers, unless STAND_IN_STRANGERS is set.
// Copies happen at once, even in a capture, and kernels do nothing. Only a host function keeps a stream
// busy. Preloading this library hides the runtime's functions of the same names.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr size_t kDeviceBytes = size_t(16) << 30;
constexpr int kInvalidValue = 1, kOutOfMemory = 2, kInvalidHandle = 400, kNotReady = 600, kNotSupported = 801;

struct Graph {
  unsigned long long id;
  std::vector<std::pair<void (*)(void *), void *>> destructors;
};

// A segment, which has a file, or a page's mapping, which has the bits of the devices that can reach it.
struct Range {
  size_t bytes;
  int file, access;
};

using Work = std::shared_future<void>;

std::mutex mutex;
std::map<const void *, Graph *> &captures = *new std::map<const void *, Graph *>;
std::map<uint64_t, size_t> &sizes = *new std::map<uint64_t, size_t>;
std::map<char *, Range> &ranges = *new std::map<char *, Range>;
// The last host function of each stream, by its id, and of each event's stream when it was recorded.
std::map<uint64_t, Work> &queued = *new std::map<uint64_t, Work>;
std::atomic<bool> has_context[2];
// The error of a failed kernel, which later calls return too.
std::atomic<int> fault = 0;
std::atomic<int> cuda_mallocs = 0;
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

// The range that has an address. The caller holds the lock.
std::pair<char *const, Range> *range_of(char *address) {
  auto found = ranges.upper_bound(address);
  if (found == ranges.begin()) return nullptr;
  return --found, address < found->first + found->second.bytes ? &*found : nullptr;
}

// Bit 3 of a stream's id, and of any other handle, is its device.
uint64_t id_of(uint64_t stream) { return stream > 2 ? stream : 8 * device + (stream == 2 ? 2 : 1); }
int device_of(uint64_t handle) { return handle >> 3 & 1; }

Work work_of(uint64_t id) {
  std::lock_guard lock(mutex);
  auto found = queued.find(id);
  return found == queued.end() ? Work() : found->second;
}

int query(Work work) {
  return work.valid() && work.wait_for(std::chrono::seconds(0)) != std::future_status::ready ? kNotReady : 0;
}

int wait(Work work) { return work.valid() ? work.wait(), 0 : 0; }

int wait_for_device(int ordinal) {
  std::unique_lock lock(mutex);
  auto all = queued;
  lock.unlock();
  for (const auto &[id, work] : all) device_of(id) == ordinal && wait(work);
  return fault;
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
#define FAILS(name) CALL(name) { return kNotSupported; }
#define MAKES(name) CALL(name, uint64_t *handle) { return set(handle, 16 * ++numbers + 8 * device); }

// Devices and contexts.
SUCCEEDS(cuInit)
CALL(cuDriverGetVersion, int *version) { return set(version, 13000); }
CALL(cudaDriverGetVersion, int *version) { return set(version, 13000); }
CALL(cuDeviceGetCount, int *count) { return set(count, 2); }
CALL(cudaGetDeviceCount, int *count) { return set(count, 2); }
CALL(cuDeviceGet, int *found, int ordinal) { return set(found, ordinal); }
CALL(cuDeviceGetAttribute, int *value) { return set(value, 1); }
CALL(cudaDeviceGetAttribute, int *value) { return set(value, 1); }
CALL(cuDeviceTotalMem_v2, size_t *bytes) { return set(bytes, kDeviceBytes); }
CALL(cuDeviceCanAccessPeer, int *can) { return set(can, !std::getenv("STAND_IN_STRANGERS")); }
CALL(cudaDeviceCanAccessPeer, int *can) { return stand_in_cuDeviceCanAccessPeer(can); }
CALL(cuDevicePrimaryCtxRetain, uint64_t *context, int ordinal) { return has_context[ordinal] = true, set(context, ordinal + 1); }
CALL(cuDevicePrimaryCtxGetState, int ordinal, int *, int *active) { return set(active, has_context[ordinal].load()); }
CALL(cuCtxGetCurrent, uint64_t *context) { return set(context, device + 1); }
CALL(cuCtxSetCurrent, uint64_t context) { return set(&device, context - 1); }
CALL(cuCtxPushCurrent_v2, uint64_t context) { return outer_devices.push_back(device), set(&device, context - 1); }
CALL(cuCtxPopCurrent_v2) { return device = outer_devices.back(), outer_devices.pop_back(), 0; }
CALL(cuCtxGetDevice, int *ordinal) { return set(ordinal, device); }
CALL(cudaGetDevice, int *ordinal) { return set(ordinal, device); }
CALL(cudaSetDevice, int ordinal) { return has_context[ordinal] = true, set(&device, ordinal); }
CALL(cudaGetDeviceProperties, cudaDeviceProp *it) {
  *it = {};
  it->totalGlobalMem = kDeviceBytes, it->major = 9, it->warpSize = 32, it->multiProcessorCount = 1;
  it->maxThreadsPerBlock = it->maxThreadsPerMultiProcessor = 1024;
  for (int &size : it->maxGridSize) size = 65535;
  return 0;
}
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuCtxEnablePeerAccess) SUCCEEDS(cudaDeviceEnablePeerAccess)
CALL(cudaGetLastError) { return fault; }
CALL(cudaDeviceSynchronize) { return wait_for_device(device); }
CALL(cuCtxSynchronize) { return wait_for_device(device); }

// PyTorch finds the driver's functions through the runtime.
FAILS(standInMissing)
CALL(cudaGetDriverEntryPointByVersion, const char *name, void **function, int, uint64_t, int *status) {
  *function = reinterpret_cast<void *>(stand_in_standInMissing);
  for (const char *suffix : {"", "_v2"}) {
    if (void *found = dlsym(RTLD_DEFAULT, (name + std::string(suffix)).c_str())) *function = found;
  }
  return set(status, 0);
}

// What tests can do and see only here.
CALL(standInFailKernel, int code) { return fault = code, 0; }
CALL(standInCountCudaMallocs) { return cuda_mallocs; }

// Streams, events and kernels.
MAKES(cuStreamCreate) MAKES(cudaStreamCreateWithPriority) MAKES(cuEventCreate) MAKES(cudaEventCreateWithFlags)
CALL(cuStreamGetId, uint64_t stream, uint64_t *id) { return set(id, id_of(stream)); }
CALL(cuStreamGetCtx, uint64_t stream, uint64_t *context) { return set(context, device_of(id_of(stream)) + 1); }
CALL(cudaDeviceGetStreamPriorityRange, int *least, int *most) { return set(least, 0), set(most, -3); }
CALL(cuLaunchHostFunc, uint64_t stream, void (*function)(void *), void *data) {
  std::packaged_task<void()> task([=, before = work_of(id_of(stream))] { wait(before), function(data); });
  std::lock_guard lock(mutex);
  queued[id_of(stream)] = task.get_future();
  return std::thread(std::move(task)).detach(), 0;
}
CALL(cuStreamSynchronize, uint64_t stream) { return wait(work_of(id_of(stream))); }
CALL(cudaStreamSynchronize, uint64_t stream) { return stand_in_cuStreamSynchronize(stream); }
CALL(cudaStreamQuery, uint64_t stream) { return query(work_of(id_of(stream))); }
CALL(cuEventRecord, uint64_t event, uint64_t stream) {
  if (device_of(event) != device_of(id_of(stream))) return kInvalidHandle;
  Work work = work_of(id_of(stream));
  std::lock_guard lock(mutex);
  return queued[event] = work, 0;
}
CALL(cudaEventRecord, uint64_t event, uint64_t stream) { return stand_in_cuEventRecord(event, stream); }
CALL(cudaEventRecordWithFlags, uint64_t event, uint64_t stream) { return stand_in_cuEventRecord(event, stream); }
CALL(cuEventQuery, uint64_t event) { return query(work_of(event)); }
CALL(cudaEventQuery, uint64_t event) { return query(work_of(event)); }
CALL(cudaEventSynchronize, uint64_t event) { return wait(work_of(event)); }
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaIpcGetEventHandle) MAKES(cudaIpcOpenEventHandle)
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
CALL(cudaMemGetInfo, size_t *free, size_t *total) { return has_context[device] = true, stand_in_cuMemGetInfo_v2(free, total); }
CALL(cuMemGetAllocationGranularity, size_t *bytes) { return set(bytes, 2 << 20); }
CALL(cuMemAddressReserve, uint64_t *address, size_t bytes) {
  return set(address, (uint64_t(reserve(bytes + (2 << 20))) | ((2 << 20) - 1)) + 1);
}
CALL(cuMemAddressFree, void *address, size_t bytes) { return munmap(address, bytes); }
CALL(cuMemCreate, uint64_t *page, size_t bytes, const int *properties) {
  constexpr int kFabricHandle = 8;
  if (fault) return fault;
  if (properties && properties[1] == kFabricHandle) return kNotSupported;
  int file = memfd_create("page", MFD_CLOEXEC);
  if (!take(file, bytes)) return close(file), kOutOfMemory;
  return set(page, file), ftruncate(file, bytes);
}
CALL(cuMemRelease, uint64_t page) { return give(page), close(page); }
CALL(cuMemMap, char *address, size_t bytes, size_t, uint64_t page) {
  if (size_t(lseek(page, 0, SEEK_END)) != bytes) return kNotSupported;
  std::lock_guard lock(mutex);
  if (!ranges.emplace(address, Range{bytes, -1, 0}).second) return kInvalidValue;
  return mmap(address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, page, 0) == MAP_FAILED;
}
CALL(cuMemSetAccess, char *address, size_t bytes, const int *location) {
  std::lock_guard lock(mutex);
  for (auto it = ranges.lower_bound(address); it != ranges.lower_bound(address + bytes); ++it) {
    it->second.access |= 1 << location[1];
  }
  return mprotect(address, bytes, PROT_READ | PROT_WRITE);
}
CALL(cuMemGetAccess, uint64_t *flags, const int *location, char *address) {
  std::lock_guard lock(mutex);
  auto *range = range_of(address);
  return range ? set(flags, range->second.access >> location[1] & 1 ? 3 : 0) : kInvalidValue;
}
CALL(cuMemUnmap, char *address, size_t bytes) {
  std::lock_guard lock(mutex);
  return ranges.erase(address), reserve(bytes, address) == MAP_FAILED;
}
CALL(cuMemGetAddressRange_v2, char **base, size_t *bytes, char *address) {
  std::lock_guard lock(mutex);
  auto *range = range_of(address);
  return range ? set(base, range->first) | set(bytes, range->second.bytes) : kInvalidValue;
}
CALL(cuMemExportToShareableHandle, int *file, uint64_t page) { return set(file, dup(page)), *file < 0 ? kOutOfMemory : 0; }
CALL(cuMemImportFromShareableHandle, uint64_t *page, uint64_t file) { return set(page, dup(file)); }
CALL(cuMemAlloc_v2, char **address, size_t bytes) {
  uint64_t page;
  if (int code = stand_in_cuMemCreate(&page, bytes, nullptr)) return code;
  *address = static_cast<char *>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, page, 0));
  std::lock_guard lock(mutex);
  return ranges[*address] = {bytes, int(page), 1 << device}, 0;
}
// As the real one does, it waits for the device.
CALL(cuMemFree_v2, char *address) {
  if (int code = wait_for_device(device)) return code;
  std::unique_lock lock(mutex);
  auto range = ranges.extract(address);
  lock.unlock();
  return range ? munmap(address, give(range.mapped().file)) | close(range.mapped().file) : 0;
}
CALL(cuMemHostAlloc, void **address, size_t bytes) { return posix_memalign(address, 4096, bytes) ? kOutOfMemory : 0; }
CALL(cuMemFreeHost, void *address) { return std::free(address), 0; }
// Legacy IPC refuses mapped pages.
CALL(cuIpcGetMemHandle, char *path, char *address) {
  std::lock_guard lock(mutex);
  auto *range = range_of(address);
  if (!range || range->second.file < 0) return kInvalidValue;
  std::memset(path, 0, CUDA_IPC_HANDLE_SIZE);
  return std::snprintf(path, CUDA_IPC_HANDLE_SIZE, "/proc/%d/fd/%d", getpid(), range->second.file) < 0;
}
CALL(cudaIpcGetMemHandle, char *path, char *address) { return stand_in_cuIpcGetMemHandle(path, address); }
CALL(cudaIpcOpenMemHandle, void **address, cudaIpcMemHandle_t path) {
  int file = open(path.reserved, O_RDWR);
  *address = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return close(file);
}
CALL(cudaIpcCloseMemHandle) { return wait_for_device(device); }
CALL(cudaMalloc, char **address, size_t bytes) {
  return has_context[device] = true, ++cuda_mallocs, stand_in_cuMemAlloc_v2(address, bytes);
}
CALL(cudaFree, char *address) { return has_context[device] = true, stand_in_cuMemFree_v2(address); }
CALL(cudaMemcpyAsync, void *to, const void *from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
CALL(cudaMemcpyPeerAsync, void *to, int, const void *from, int, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
CALL(cuMemcpyAsync, void *to, const void *from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
CALL(cuMemsetD8Async, void *to, unsigned char value, size_t bytes) { return std::memset(to, value, bytes), 0; }
SUCCEEDS(cudaMemsetAsync)
CALL(cudaPointerGetAttributes, cudaPointerAttributes *it) { return *it = {}, 0; }

// The library looks these up, and no program here needs them.
FAILS(cuDeviceGetMemPool) FAILS(cuStreamBeginCapture_v2) FAILS(cuStreamEndCapture)
FAILS(cuStreamUpdateCaptureDependencies) FAILS(cuGraphGetNodes) FAILS(cuGraphGetRootNodes) FAILS(cuGraphNodeGetType)
FAILS(cuGraphNodeGetDependentNodes) FAILS(cuGraphHostNodeGetParams) FAILS(cuGraphDestroyNode) FAILS(cuGraphDestroy)
FAILS(cuGraphInstantiateWithFlags) FAILS(cuGraphLaunch) FAILS(cuGraphExecDestroy) FAILS(cuUserObjectRelease)
FAILS(cuGraphMemcpyNodeGetParams) FAILS(cuGraphMemsetNodeGetParams) FAILS(cuGraphChildGraphNodeGetGraph)
FAILS(cuGraphMemAllocNodeGetParams) FAILS(cuGraphMemFreeNodeGetParams)
FAILS(cuMemAllocManaged) FAILS(cuMemAllocAsync) FAILS(cuMemFreeAsync)
FAILS(cuMemPoolGetAttribute) FAILS(cuMemPoolSetAttribute) FAILS(cuMemPoolSetAccess) FAILS(cuMemPrefetchAsync)
FAILS(cuPointerGetAttribute) FAILS(cuIpcOpenMemHandle_v2) FAILS(cuIpcCloseMemHandle)
