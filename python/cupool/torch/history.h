// PyTorch's recorded history and its snapshots, made from a pool's events and pieces.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "hooks.h"

namespace cupool {

using namespace c10::cuda::CUDACachingAllocator;
using c10::CachingDeviceAllocator::AnnotationEntry;
using c10::CachingDeviceAllocator::parseTraceEntryAction;
using Stack = std::shared_ptr<c10::GatheredContext>;

// Events arrive under a pool's lock, so no hook is called under this class's own.
class History {
 public:
  // The stack of the call that this thread is making, and what it has said of its work.
  static inline thread_local Stack allocating;
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  bool is_recording() const { return is_recording_; }

  // Returns whether any event is wanted now.
  bool configure(bool enabled, CreateContextFn recorder, size_t capacity, RecordContext when,
                 bool clears, const std::vector<std::string> &skipped) {
    TORCH_CHECK(when == RecordContext::NEVER || recorder, "cupool: stacks need a recorder");
    std::set<TraceEntry::Action> actions;
    for (const auto &name : skipped) actions.insert(parseTraceEntryAction(name));
    std::lock_guard lock(mutex_);
    is_recording_ = enabled, recorder_ = recorder, when_ = enabled ? when : RecordContext::NEVER;
    capacity_ = std::max<size_t>(capacity, 1), skipped_ = actions;
    if (!enabled || clears) traces_.clear(), annotations_.clear();
    if (!enabled) stacks_.clear();
    return enabled || !trackers_.empty();
  }

  void attach(AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
  }

  // The caller's stack, if that much is being recorded. This may take Python's lock.
  Stack gather(RecordContext level) const {
    CreateContextFn recorder = when_ >= level ? recorder_.load() : nullptr;
    return recorder ? recorder() : nullptr;
  }

  // Another thread may carry out a free, so its stack is left where that one finds it.
  void expect_free(const void *address) {
    if (Stack stack = gather(RecordContext::ALL)) {
      std::lock_guard lock(mutex_);
      stacks_[uint64_t(address)].freed = std::move(stack);
    }
  }

  Stack stack_of(const void *address) {
    std::lock_guard lock(mutex_);
    auto found = stacks_.find(uint64_t(address));
    return found == stacks_.end() ? nullptr : found->second.allocated;
  }

  void see(int device, const Event &event) {
    static constexpr TraceEntry::Action kActions[] = {
        TraceEntry::ALLOC,         TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED,
        TraceEntry::SEGMENT_ALLOC, TraceEntry::SEGMENT_FREE,   TraceEntry::SEGMENT_MAP,
        TraceEntry::SEGMENT_UNMAP};
    std::lock_guard lock(mutex_);
    Stack stack = allocating;
    if (event.action == Action::Allocate && stack) {
      stacks_[event.address] = {stack, nullptr};
    } else if (event.action == Action::Free || event.action == Action::Complete) {
      auto found = stacks_.find(event.address);
      Stacks known = found == stacks_.end() ? Stacks() : found->second;
      stack = known.freed ? known.freed : known.allocated;
      if (event.action == Action::Complete) stacks_.erase(event.address);
    }
    TraceEntry made = entry(kActions[int(event.action)], device, event, stack);
    // PyTorch 2.11 leaves an entry's pool out of its snapshots, and `cupool fit` needs it.
    if (event.action >= Action::Borrow) {
      made.user_metadata_ = event.pool.high || event.pool.low ? "cupool: private pool" : "cupool";
    }
    add(std::move(made));
  }

  // Adds an entry for which no pool has an event.
  void note(TraceEntry::Action action, int device, const Event &event, const Stack &stack,
            const std::string &metadata = user_metadata) {
    auto made = entry(action, device, event, stack);
    made.user_metadata_ = metadata;
    std::lock_guard lock(mutex_);
    add(std::move(made));
  }

  void annotate(AnnotationEntry annotation) {
    std::lock_guard lock(mutex_);
    push(annotations_, std::move(annotation));
  }

  // Adds one device's segments to a snapshot, and its history if `has_traces`. The pool is locked.
  void add_device(SnapshotInfo &out, int device, const std::vector<Piece> &pieces, bool has_traces) {
    std::lock_guard lock(mutex_);
    std::vector<SegmentInfo> segments = segments_of(device, pieces);
    if (has_traces) {
      for (const TraceEntry &entry : traces_[device]) add_cut(out.device_traces[device], entry, segments);
    }
    Event now{};
    for (const auto &segment : segments) now.bytes += segment.active_size;
    add(entry(TraceEntry::SNAPSHOT, device, now, nullptr));
    out.segments.insert(out.segments.end(), segments.begin(), segments.end());
  }

  // Adds the annotations, and gives every time in microseconds.
  void finish(SnapshotInfo &out) {
    std::lock_guard lock(mutex_);
    auto to_ns = clock_.makeConverter();
    auto convert = [&](auto &entry) { entry.time_.t_ = to_ns(entry.time_.approx_t_) / 1000; };
    out.external_annotations.assign(annotations_.begin(), annotations_.end());
    for (auto &annotation : out.external_annotations) convert(annotation);
    for (auto &trace : out.device_traces) std::for_each(trace.begin(), trace.end(), convert);
  }

 private:
  struct Stacks {
    Stack allocated, freed;
  };

  TraceEntry entry(TraceEntry::Action action, int device, const Event &event, Stack stack) const {
    return {action,
            c10::DeviceIndex(device),
            event.address,
            event.bytes,
            reinterpret_cast<void *>(event.stream),
            {event.pool.high, event.pool.low},
            c10::getApproximateTime(),
            when_ >= RecordContext::ALLOC ? std::move(stack) : nullptr,
            compile_contexts.empty() ? "N/A" : compile_contexts.back(),
            user_metadata};
  }

  void add(TraceEntry entry) {
    for (const auto &tracker : trackers_) tracker(entry);
    if (!skipped_.count(entry.action_)) push(traces_[entry.device_], std::move(entry));
  }

  template <class Entry>
  void push(std::deque<Entry> &ring, const Entry &entry) {
    if (is_recording_) ring.push_back(entry);
    while (ring.size() > capacity_) ring.pop_front();
  }

  std::vector<SegmentInfo> segments_of(int device, const std::vector<Piece> &pieces) const {
    std::vector<SegmentInfo> segments;
    for (const Piece &piece : pieces) {
      if (piece.starts_segment) {
        SegmentInfo &segment = segments.emplace_back();
        segment.device = c10::DeviceIndex(device);
        segment.address = piece.address;
        segment.stream = reinterpret_cast<void *>(piece.owner.stream);
        segment.owner_private_pool_id = {piece.owner.pool.high, piece.owner.pool.low};
        segment.registration_counter = int32_t(piece.owner.number);
        segment.is_large = !piece.owner.is_small;
        segment.is_expandable = !piece.owner.is_borrowed;
      }
      SegmentInfo &segment = segments.back();
      auto found = piece.is_active ? stacks_.find(piece.address) : stacks_.end();
      segment.blocks.push_back({piece.bytes, piece.requested_bytes, 0, piece.is_live, piece.is_active,
                                found == stacks_.end() ? nullptr : found->second.allocated});
      segment.total_size += piece.bytes;
      segment.requested_size += piece.requested_bytes;
      segment.allocated_size += piece.is_live ? piece.bytes : 0;
      segment.active_size += piece.is_active ? piece.bytes : 0;
    }
    return segments;
  }

  // PyTorch's viewer undoes the history from the final segments, and needs each mapping to lie in
  // one of them, on its stream, or in none. Memory changes streams here, so it is cut to suit.
  static void add_cut(std::vector<TraceEntry> &out, const TraceEntry &entry,
                      const std::vector<SegmentInfo> &segments) {
    if (entry.action_ != TraceEntry::SEGMENT_MAP && entry.action_ != TraceEntry::SEGMENT_UNMAP) {
      return out.push_back(entry);
    }
    for (size_t start = entry.addr_, end = start + entry.size_; start < end;) {
      auto next = std::partition_point(segments.begin(), segments.end(), [&](const auto &it) {
        return it.address + it.total_size <= start;
      });
      TraceEntry &part = out.emplace_back(entry);
      size_t border = next == segments.end() ? end : next->address;
      if (border <= start) border += next->total_size, part.stream_ = next->stream;
      part.addr_ = start, part.size_ = std::min(border, end) - start;
      start += part.size_;
    }
  }

  std::mutex mutex_;
  // These three are written under the lock, and read outside it too.
  std::atomic<bool> is_recording_ = false;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;
  std::atomic<CreateContextFn> recorder_ = nullptr;
  size_t capacity_ = 1;
  std::set<TraceEntry::Action> skipped_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::map<int, std::deque<TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
  std::unordered_map<uint64_t, Stacks> stacks_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace cupool
