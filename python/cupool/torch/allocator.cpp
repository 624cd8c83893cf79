// PyTorch's CUDA allocator, as calls to the native library, which has the rules. The base class's
// layout changes with each release, so this is compiled against the installed PyTorch.

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include "history.h"
#include "hooks.h"
#include "settings.h"

namespace cupool {
namespace {

using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using Filter = std::function<bool(cudaStream_t)>;
using Source = std::shared_ptr<CUDAAllocator>;

// A segment may be asked for, or returned, while a stream is capturing.
using Relaxed = c10::cuda::CUDAStreamCaptureModeGuard;

// The format of PyTorch's handle for a shared tensor.
constexpr uint8_t kHandleVersion = CUPOOL_TORCH >= 213 ? 3 : 2;

// Never destroyed: tensors are freed up to the very end of a process.
History &history = *new History;

// What a caller's function threw during this thread's hook, through which nothing may unwind. It
// is raised only if the call that it was part of fails.
thread_local std::exception_ptr thrown;

template <class Body>
auto caught(Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (...) {
    thrown = std::current_exception();
    return decltype(body())();
  }
}

PrivateId id_of(MempoolId_t id) { return {id.first, id.second}; }

void see(int device, const Event *event) noexcept {
  try {
    history.see(device, *event);
  } catch (const std::exception &error) {
    TORCH_WARN("cupool: a tracker of allocations failed: ", error.what());
  }
}

// Frees the tensors that other processes have finished with.
void relieve() noexcept {
  caught([] {
    auto *registry = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto &name : registry->Keys()) registry->Create(name)->Execute();
  });
}

// These two must call the runtime's own symbols, which torch_memory_saver replaces.
uint64_t cuda_malloc(int device, uint64_t bytes) noexcept {
  return caught([&] {
    c10::cuda::CUDAGuard guard(device);
    Relaxed relaxed(cudaStreamCaptureModeRelaxed);
    void *address = nullptr;
    cudaError_t code = cudaMalloc(&address, bytes);
    if (code == cudaErrorMemoryAllocation) return (void)cudaGetLastError(), uint64_t(0);
    C10_CUDA_CHECK(code);
    return uint64_t(address);
  });
}

void cuda_free(int device, uint64_t address) noexcept {
  caught([&] {
    c10::cuda::CUDAGuard guard(device);
    Relaxed relaxed(cudaStreamCaptureModeRelaxed);
    C10_CUDA_CHECK(cudaFree(reinterpret_cast<void *>(address)));
  });
}

Description describe(const void *address) {
  Description block;
  call(cupool_torch_describe, address, &block);
  return block;
}

void report_to_profiler(void *address, int64_t bytes, const Description &block) {
  c10::reportMemoryUsageToProfiler(address, bytes, block.allocated_bytes + std::min<int64_t>(bytes, 0),
                                   block.reserved_bytes, {c10::kCUDA, DeviceIndex(block.device)});
}

void free_block(void *address) {
  if (address == nullptr) return;
  if (auto *tracer = c10::impl::GPUTrace::get_trace()) {
    (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, uintptr_t(address));
  }
  Description block;
  Failure ignored;
  if (c10::memoryProfilingEnabled() && cupool_torch_describe(address, &block, &ignored)) {
    report_to_profiler(address, -int64_t(block.bytes), block);
  }
  history.expect_free(address);
  call(cupool_torch_free, address);
}

void copy(c10::CachingAllocator::StatArray &to, const Gauges &from) {
  for (size_t kind = 0; kind < from.size(); ++kind) {
    to[kind] = {from[kind].current, from[kind].peak, from[kind].rises, from[kind].falls};
  }
}

// A checkpoint, and the addresses that are live in it.
struct State final : AllocatorState {
  State(DeviceIndex device, MempoolId_t id) {
    auto take = [&](std::vector<void *> addresses) { live = std::move(addresses); };
    call(cupool_torch_checkpoint, device, id_of(id), &checkpoint, sink<void *>(take));
  }
  ~State() override { cupool_torch_discard_checkpoint(checkpoint); }

  Checkpoint *checkpoint = nullptr;
  std::vector<void *> live;
};

class Allocator final : public CUDAAllocator {
 public:
  explicit Allocator(CUDAAllocator *previous) : previous_(previous) {}

  std::string name() override { return settings::is_parsing ? previous_->name() : "cupool"; }

  void init(int devices) override {
    settings::start();
    previous_->init(devices);
    double fraction = CUDAAllocatorConfig::per_process_memory_fraction();
    for (int device = devices_; device < devices && fraction < 1; ++device) {
      call(cupool_torch_set_fraction, device, fraction);
    }
    devices_ = devices;
  }

  bool initialized() override { return devices_ > 0; }

  // Blocks. While caching is off they are plain cudaMallocs, which the previous allocator makes.

  void enable(bool value) override { previous_->enable(value), is_enabled_ = value; }
  bool isEnabled() const override { return is_enabled_; }

  DataPtr allocate(size_t bytes) override {
    if (!caches()) return previous_->allocate(bytes);
    DeviceIndex device = c10::cuda::current_device();
    void *address = allocate_on(device, bytes, c10::cuda::getCurrentCUDAStream(device));
    return {address, address, free_block, {c10::kCUDA, device}};
  }

  void *raw_alloc(size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream());
  }

  void *raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    if (!caches()) return previous_->raw_alloc_with_stream(bytes, stream);
    return allocate_on(c10::cuda::current_device(), bytes, stream);
  }

  void raw_delete(void *address) override { raw_deleter()(address); }

  c10::DeleterFnPtr raw_deleter() const override {
    return caches() ? free_block : previous_->raw_deleter();
  }

  void recordStream(const DataPtr &data, CUDAStream stream) override {
    if (data.get() == nullptr || data.get_deleter() != free_block) return;
    // An external stream's id is its handle. PyTorch never destroys one of its own.
    auto handle = uint64_t(stream.stream());
    bool is_own = handle == 0 || uint64_t(stream.id()) != handle;
    call(cupool_torch_record_stream, data.get(), handle, stream.device_index(), is_own);
  }

  void emptyCache(MempoolId_t id) override {
    Allocating allocating;
    thrown = nullptr;
    call(cupool_torch_empty_cache, id_of(id));
    rethrow();
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    call(cupool_torch_set_fraction, checked(device), fraction);
  }

  double getMemoryFraction(DeviceIndex device) override {
    double fraction;
    call(cupool_torch_fraction, checked(device), &fraction);
    return fraction;
  }

  void cacheInfo(DeviceIndex device, size_t *largest_bytes) override {
    call(cupool_torch_available, checked(device), largest_bytes);
  }

  // Private pools.

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, Source source) override {
    auto allocate = [](void *it, uint64_t bytes) {
      return caught([&] {
        Relaxed relaxed(cudaStreamCaptureModeRelaxed);
        return uint64_t((*static_cast<Source *>(it))->raw_alloc(bytes));
      });
    };
    auto free = [](void *it, uint64_t address) {
      try {
        Relaxed relaxed(cudaStreamCaptureModeRelaxed);
        (*static_cast<Source *>(it))->raw_delete(reinterpret_cast<void *>(address));
      } catch (const std::exception &error) {
        TORCH_WARN("cupool: a MemPool's allocator did not take its segment back: ", error.what());
      }
    };
    int index = checked(device);
    Object object = source ? own(std::move(source)) : Object{nullptr, [](void *) {}};
    call(cupool_torch_retain, index, id_of(id), CppSource{object, allocate, free});
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, Filter filter) override {
    auto current = uint64_t(c10::cuda::getCurrentCUDAStream(checked(device)).stream());
    auto accepts = [](void *it, uint64_t stream) {
      return caught([&] { return (*static_cast<Filter *>(it))(cudaStream_t(stream)); });
    };
    call(cupool_torch_begin_route, device, id_of(id), CppFilter{own(std::move(filter)), accepts}, current);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    call(cupool_torch_end_route, device, id_of(id));
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    call(cupool_torch_release, device, id_of(id));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    int uses = 0;
    call(cupool_torch_uses, device, id_of(id), &uses);
    return uses;
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool value) override {
    call(cupool_torch_set_last_resort, device, id_of(id), value);
  }

  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    call(cupool_torch_forbid_splits, device, id_of(id));
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void *> &expected) override {
    State now(device, id);
    return std::unordered_set<void *>(now.live.begin(), now.live.end()) == expected;
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    return std::make_shared<State>(device, id);
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<AllocatorState> given) override {
    auto state = std::dynamic_pointer_cast<State>(given);
    TORCH_CHECK(state, "cupool: the checkpoint is another allocator's");
    CheckpointDelta delta;
    auto take = [&](std::vector<void *> freed) { delta.ptrs_freed = std::move(freed); };
    Allocating allocating;
    call(cupool_torch_restore, device, state->checkpoint, sink<void *>(take));
    for (void *address : state->live) {
      delta.dataptrs_allocd.emplace_back(address, address, free_block, c10::Device(c10::kCUDA, device));
    }
    return delta;
  }

  // Statistics and history.

  DeviceStats getDeviceStats(DeviceIndex device) override {
    Usage usage{};
    call(cupool_torch_usage, checked(device), &usage);
    DeviceStats stats;
    copy(stats.allocation, usage.allocated);
    copy(stats.allocated_bytes, usage.allocated_bytes);
    copy(stats.active, usage.active);
    copy(stats.active_bytes, usage.active_bytes);
    copy(stats.requested_bytes, usage.requested_bytes);
    copy(stats.segment, usage.segments);
    copy(stats.reserved_bytes, usage.reserved_bytes);
    stats.num_alloc_retries = usage.retries, stats.num_ooms = usage.exhaustions;
    stats.num_sync_all_streams = usage.waits;
    stats.num_device_alloc = usage.segments[0].rises, stats.num_device_free = usage.segments[0].falls;
    // PyTorch's value for no limit.
    stats.max_split_size = -1;
#if CUPOOL_TORCH >= 213
    auto take = [&](const std::vector<PrivateUsage> &pools) {
      for (const auto &[id, bytes] : pools) {
        copy(stats.reserved_bytes_by_private_pools[{id.high, id.low}], bytes);
      }
    };
    call(cupool_torch_private_usage, device, sink<PrivateUsage>(take));
#endif
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    call(cupool_torch_reset, checked(device), Reset::Sums);
  }

  void resetPeakStats(DeviceIndex device) override {
    call(cupool_torch_reset, checked(device), Reset::Peaks);
  }

  SnapshotInfo snapshot(MempoolId_t id, bool has_traces) override {
    SnapshotInfo out{};
    out.device_traces.resize(devices_);
    thrown = nullptr;
    for (int device = 0; device < devices_; ++device) {
      auto take = [&](const std::vector<Piece> &pieces) {
        caught([&] { history.add_device(out, device, pieces, has_traces); });
      };
      call(cupool_torch_snapshot, device, sink<Piece>(take));
    }
    rethrow();
    if (id != MempoolId_t()) {
      auto is_other = [&](const SegmentInfo &it) { return it.owner_private_pool_id != id; };
      out.segments.erase(std::remove_if(out.segments.begin(), out.segments.end(), is_other),
                         out.segments.end());
    }
    if (has_traces) history.finish(out);
    out.config_metadata = settings::report();
    return out;
  }

  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override {
    TORCH_CHECK(false, "cupool keeps no expandable segment for each stream: use memory_snapshot");
  }

  bool isHistoryEnabled() override { return history.is_recording(); }

  void recordHistory(bool enabled, CreateContextFn recorder, size_t capacity, RecordContext when,
                     bool clears, const std::vector<std::string> &skipped) override {
    cupool_torch_watch(see, history.configure(enabled, recorder, capacity, when, clears, skipped));
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    history.attach(std::move(tracker));
    cupool_torch_watch(see, true);
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &metadata) override {
    if (!history.is_recording()) return;
    AnnotationEntry annotation(c10::cuda::current_device(), c10::getApproximateTime());
    annotation.metadata_.insert(metadata.begin(), metadata.end());
    history.annotate(std::move(annotation));
  }

  void pushCompileContext(std::string &context) override { History::compile_contexts.push_back(context); }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  void setUserMetadata(const std::string &metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }

#if CUPOOL_TORCH >= 212
  Stack getContextForPointer(const void *address) override { return history.stack_of(address); }

  // No request is rejected ahead of a real shortage, so there is nothing to tell it.
  void attachOomRejectionObserver(OomRejectionObserver) override {}
#endif

#if CUPOOL_TORCH >= 214
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void *address, const std::string &metadata) override {
    Description block = describe(address);
    Event event{{}, uint64_t(address), block.bytes, 0, {}};
    history.note(TraceEntry::ANNOTATE, block.device, event, history.gather(RecordContext::ALLOC), metadata);
  }
#endif

  // Other processes and devices.

  void *getBaseAllocation(void *address, size_t *bytes) override {
    Description block = describe(address);
    if (bytes != nullptr) *bytes = block.segment ? block.segment_bytes : block.bytes;
    return block.segment ? reinterpret_cast<void *>(block.segment) : address;
  }

  ShareableHandle shareIpcHandle(void *address) override {
    if (uint64_t segment = describe(address).segment) {
      cudaIpcMemHandle_t handle;
      cudaError_t code = cudaIpcGetMemHandle(&handle, reinterpret_cast<void *>(segment));
      if (code != cudaSuccess) (void)cudaGetLastError();
      TORCH_CHECK(code == cudaSuccess, "cupool: CUDA cannot share this kind of memory: ", cudaGetErrorString(code));
      // Libraries that open the handle themselves skip the two bytes of PyTorch's header.
      std::string header{char(kHandleVersion), 'c'};
      return {ptrdiff_t(uint64_t(address) - segment), header.append(handle.reserved, sizeof handle)};
    }
    uint64_t offset;
    std::string handle;
    auto take = [&](const std::vector<char> &bytes) { handle.assign(bytes.begin(), bytes.end()); };
    call(cupool_torch_export, address, kHandleVersion, &offset, sink<char>(take));
    return {ptrdiff_t(offset), std::move(handle)};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    Import *import = nullptr;
    void *address;
    call(cupool_torch_import, c10::cuda::current_device(), handle.data(), handle.size(), &import, &address);
    if (import == nullptr) return previous_->getIpcDevPtr(std::move(handle));
    return {address, [import](void *) { cupool_torch_discard_import(import); }};
  }

  // Lets `device` reach the memory of `owner`.
  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    // The previous allocator has the memory that other processes' PyTorch has sent.
    previous_->enablePeerAccess(device, owner);
    // This covers plain segments. The backend cudaMallocAsync has not done it.
    c10::cuda::CUDAGuard guard(device);
    cudaError_t code = cudaDeviceEnablePeerAccess(owner, 0);
    if (code == cudaErrorPeerAccessAlreadyEnabled) code = (cudaGetLastError(), cudaSuccess);
    C10_CUDA_CHECK(code);
    call(cupool_torch_open_to_peer, checked(owner), checked(device));
  }

  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                          cudaStream_t stream, bool are_peers) override {
    if (are_peers || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void copy_data(void *to, const void *from, size_t bytes) const override {
    previous_->copy_data(to, from, bytes);
  }

 private:
  // Gives the events of one call the caller's stack.
  struct Allocating {
    Allocating() {
      if (Stack stack = history.gather(RecordContext::STATE)) {
        outer = std::exchange(History::allocating, std::move(stack));
      }
    }
    ~Allocating() {
      if (outer) History::allocating = std::move(*outer);
    }

    std::optional<Stack> outer;
  };

  static void rethrow() {
    if (thrown) std::rethrow_exception(std::exchange(thrown, nullptr));
  }

  int checked(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < devices_, "cupool: Invalid device argument ", int(device));
    return device;
  }

  bool caches() const { return is_enabled_ && !settings::forbids_caching(); }

  void *allocate_on(DeviceIndex device, size_t bytes, cudaStream_t stream) {
    if (bytes == 0) return nullptr;
    Allocating allocating;
    Failure failure;
    void *address = nullptr;
    thrown = nullptr;
    if (!cupool_torch_alloc(device, bytes, uint64_t(stream), settings::wants_plain(), relieve, &address, &failure)) {
      rethrow();
      refuse(device, bytes, stream, failure);
    }
    if (c10::memoryProfilingEnabled()) {
      Description block = describe(address);
      report_to_profiler(address, int64_t(block.bytes), block);
    }
    if (auto *tracer = c10::impl::GPUTrace::get_trace()) {
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, uintptr_t(address));
    }
    return address;
  }

  [[noreturn]] void refuse(DeviceIndex device, size_t bytes, cudaStream_t stream, const Failure &failure) {
    if (!failure.out_of_memory) raise(failure);
    auto [free_bytes, total_bytes] = getMemoryInfo(device);
    history.note(TraceEntry::OOM, device, {{}, free_bytes, bytes, uint64_t(stream), {}}, History::allocating);
    Usage usage{};
    call(cupool_torch_usage, device, &usage);
    c10::reportOutOfMemoryToProfiler(int64_t(bytes), usage.allocated_bytes[0].current,
                                     usage.reserved_bytes[0].current, {c10::kCUDA, device});
    std::unique_lock lock(mutex_);
    auto observers = observers_;
    lock.unlock();
    auto allowed_bytes = size_t(getMemoryFraction(device) * double(total_bytes));
    for (const auto &observer : observers) observer(device, bytes, allowed_bytes, free_bytes);
    // Libraries look for PyTorch's own opening words.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", c10::CachingAllocator::format_size(bytes),
                             ". GPU ", int(device), ", cupool: ", failure.message));
  }

  CUDAAllocator *previous_;
  std::atomic<int> devices_ = 0;
  std::atomic<bool> is_enabled_ = true;
  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace
}  // namespace cupool

// Makes it PyTorch's allocator, for torch.cuda and for torch.accelerator, unless the last is in use.
extern "C" __attribute__((visibility("default"))) bool cupool_install() noexcept {
  using namespace c10::cuda::CUDACachingAllocator;
  if (get()->initialized()) return false;
  namespace settings = cupool::settings;
  settings::watch_parser();
  cupool::cupool_torch_attach({cupool::cuda_malloc, cupool::cuda_free, [] {
    return cupool::caught([] { return settings::start(), settings::wants_plain(); });
  }});
  auto *ours = new cupool::Allocator(get());
  allocator.store(ours);
  c10::SetAllocator(c10::kCUDA, ours, 1);
  return true;
}
