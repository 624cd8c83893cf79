// The native library's side of the allocator. python/src/hooks.rs defines the functions, and says
// what they do. Each type has the layout of the Rust type of the same name.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/util/Exception.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace cupool {

struct Failure {
  bool out_of_memory;
  uint32_t driver_code;
  char message[2048];
};

struct PrivateId {
  uint64_t high, low;
};

struct Gauge {
  int64_t current, peak, rises, falls;
};

// All blocks, the small ones, and the large ones.
using Gauges = std::array<Gauge, 3>;

struct Usage {
  Gauges allocated, allocated_bytes, active, active_bytes, requested_bytes, segments, reserved_bytes;
  int64_t retries, exhaustions, waits;
};

struct PrivateUsage {
  PrivateId pool;
  Gauges reserved_bytes;
};

enum class Reset { Peaks, Sums };
enum class Action { Allocate, Free, Complete, Borrow, Return, Map, Unmap };

struct Event {
  Action action;
  uint64_t address, bytes, stream;
  PrivateId pool;
};

struct Owner {
  uint64_t stream;
  PrivateId pool;
  uint32_t number;
  bool is_small, is_borrowed;
};

struct Piece {
  uint64_t address, bytes, requested_bytes;
  Owner owner;
  bool starts_segment, is_live, is_active;
};

struct Description {
  int device;
  uint64_t bytes;
  int64_t allocated_bytes, reserved_bytes;
  uint64_t segment, segment_bytes;
};

struct Object {
  void *data;
  void (*destroy)(void *);
};

struct CppFilter {
  Object object;
  bool (*accepts)(void *, uint64_t stream);
};

struct CppSource {
  Object object;
  uint64_t (*allocate)(void *, uint64_t bytes);
  void (*free)(void *, uint64_t address);
};

template <class T>
struct Sink {
  void *data;
  void (*take)(void *, const T *, size_t);
};

struct Runtime {
  uint64_t (*allocate)(int device, uint64_t bytes);
  void (*free)(int device, uint64_t address);
  bool (*wants_plain)();
};

struct Checkpoint;
struct Import;

extern "C" {
void cupool_torch_attach(Runtime);
bool cupool_torch_maps_pages();
bool cupool_torch_open_to_peer(int device, int peer, Failure *);
void cupool_torch_watch(void (*see)(int device, const Event *), bool is_watched);
bool cupool_torch_alloc(int device, size_t bytes, uint64_t stream, bool wants_plain, void (*relieve)(), void **, Failure *);
bool cupool_torch_free(const void *, Failure *);
bool cupool_torch_describe(const void *, Description *, Failure *);
bool cupool_torch_record_stream(const void *, uint64_t stream, int device, bool is_lasting, Failure *);
bool cupool_torch_empty_cache(PrivateId, Failure *);
bool cupool_torch_set_fraction(int device, double, Failure *);
bool cupool_torch_fraction(int device, double *, Failure *);
bool cupool_torch_available(int device, size_t *, Failure *);
bool cupool_torch_usage(int device, Usage *, Failure *);
bool cupool_torch_private_usage(int device, Sink<PrivateUsage>, Failure *);
bool cupool_torch_reset(int device, Reset, Failure *);
bool cupool_torch_snapshot(int device, Sink<Piece>, Failure *);
bool cupool_torch_retain(int device, PrivateId, CppSource, Failure *);
bool cupool_torch_release(int device, PrivateId, Failure *);
bool cupool_torch_uses(int device, PrivateId, int *, Failure *);
bool cupool_torch_set_last_resort(int device, PrivateId, bool, Failure *);
bool cupool_torch_forbid_splits(int device, PrivateId, Failure *);
bool cupool_torch_begin_route(int device, PrivateId, CppFilter, uint64_t stream, Failure *);
bool cupool_torch_end_route(int device, PrivateId, Failure *);
bool cupool_torch_checkpoint(int device, PrivateId, Checkpoint **, Sink<void *>, Failure *);
bool cupool_torch_restore(int device, const Checkpoint *, Sink<void *>, Failure *);
void cupool_torch_discard_checkpoint(Checkpoint *);
bool cupool_torch_export(const void *, uint8_t version, uint64_t *offset, Sink<char>, Failure *);
bool cupool_torch_import(int device, const char *handle, size_t bytes, Import **, void **, Failure *);
void cupool_torch_discard_import(Import *);
}

// Throws a hook's failure. CUDA's errors become AcceleratorError, with PyTorch's own text, since
// programs catch that after a kernel has failed. The driver and the runtime number them alike.
[[noreturn]] inline void raise(const Failure &failure) {
  if (!failure.out_of_memory) C10_CUDA_CHECK(cudaError_t(failure.driver_code));
  TORCH_CHECK(false, "cupool: ", failure.message);
}

// Calls a hook, and throws if it fails.
template <class Hook, class... Arguments>
void call(Hook hook, Arguments... arguments) {
  Failure failure;
  if (!hook(arguments..., &failure)) raise(failure);
}

// Moves a value to the heap, for the native library to destroy.
template <class T>
Object own(T value) {
  return {new T(std::move(value)), [](void *it) noexcept { delete static_cast<T *>(it); }};
}

// Has a hook give its list to `take`, which must outlive the call.
template <class T, class Take>
Sink<T> sink(Take &take) {
  return {&take, [](void *it, const T *items, size_t count) noexcept {
            (*static_cast<Take *>(it))(std::vector<T>(items, items + count));
          }};
}

}  // namespace cupool
