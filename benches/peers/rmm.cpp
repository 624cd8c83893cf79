// RMM's pool, at its best: all of its memory is preallocated, unless its footprint is being measured.
#include <rmm/cuda_device.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "replay.hpp"

class Rmm {
 public:
  Rmm(uint64_t peak_live_bytes, uint64_t budget_bytes)
      : pool_(rmm::mr::cuda_memory_resource{},
              rmm::align_up(budget_bytes ? budget_bytes : ample_bytes(peak_live_bytes), kAlignment)) {}

  void* allocate(uint64_t bytes, cudaStream_t stream) {
    return pool_.allocate(cuda::stream_ref{stream}, bytes, kAlignment);
  }

  void free(void* address, uint64_t bytes, cudaStream_t stream) {
    pool_.deallocate(cuda::stream_ref{stream}, address, bytes, kAlignment);
  }

  uint64_t peak_reserved_bytes() { return pool_.pool_size(); }

 private:
  static uint64_t ample_bytes(uint64_t peak_live_bytes) {
    return std::min<uint64_t>(3 * peak_live_bytes, rmm::percent_of_free_device_memory(75));
  }

  static constexpr size_t kAlignment = rmm::CUDA_ALLOCATION_ALIGNMENT;
  rmm::mr::pool_memory_resource pool_;
};

int main(int argc, char** argv) { return replay::main<Rmm>(argc, argv); }
