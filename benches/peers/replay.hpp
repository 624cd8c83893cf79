// The replay loop of the C++ contestants. It mirrors src/measure.rs step for step.
//
// A contestant is a class with
//   Contestant(uint64_t expected_bytes, uint64_t budget_bytes)                   // 0: none of either
//   void* allocate(uint64_t bytes, cudaStream_t)                                 // throws if full
//   void free(void*, uint64_t bytes, cudaStream_t)
//   uint64_t peak_reserved_bytes()
//
// Usage: PROGRAM NAME EVENTS_DIR MEASURE...
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace replay {

using Clock = std::chrono::steady_clock;
using Streams = std::vector<cudaStream_t>;

constexpr int kWarmUpPasses = 2;
constexpr int kSettlingPasses = 5;
constexpr int kFootprintPasses = 20;
constexpr int kBudgetPasses = 9;
constexpr size_t kLateCalls = 8;
constexpr int kTimedPasses = 7;
constexpr int kLegacyPasses = 3;
constexpr size_t kChunkEvents = 256;
constexpr size_t kBusyBytes = size_t{512} << 20;
constexpr size_t kMostThreads = 16;
constexpr auto kThreadWarmUp = std::chrono::milliseconds(200);
constexpr auto kThreadWindow = std::chrono::milliseconds(200);

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline double nanoseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

// The layouts that `cupool-bench prepare` writes.
struct Header {
  uint64_t events, slots, streams, peak_live_bytes, torch_budget_bytes;
};
struct Event {
  uint64_t bytes;
  uint32_t slot;
  uint16_t stream;
  uint16_t is_free;
};

struct Trace : Header {
  std::string name;
  std::vector<Event> list;

  explicit Trace(const std::filesystem::path& path) : Header{}, name(path.stem()) {
    std::ifstream file(path, std::ios::binary);
    file.read(reinterpret_cast<char*>(static_cast<Header*>(this)), sizeof(Header));
    list.resize(events);
    file.read(reinterpret_cast<char*>(list.data()), events * sizeof(Event));
    if (!file) throw std::runtime_error("cannot read " + path.string());
  }
};

// One thread's live blocks.
template <class Contestant>
class Player {
 public:
  Player(Contestant& contestant, const Trace& trace, Streams streams)
      : contestant_(contestant), trace_(trace), streams_(std::move(streams)), live_(trace.slots) {}
  Player(const Player&) = delete;

  ~Player() {
    for (const Block& block : live_) {
      if (block.made_by) contestant_.free(block.address, block.made_by->bytes, streams_[block.made_by->stream]);
    }
  }

  void step(const Event& event) {
    Block& block = live_[event.slot];
    if (event.is_free) {
      contestant_.free(block.address, event.bytes, streams_[event.stream]);
      block.made_by = nullptr;
    } else {
      block = {contestant_.allocate(event.bytes, streams_[event.stream]), &event};
    }
  }

  // Nanoseconds per operation over one pass.
  double pass() {
    const auto start = Clock::now();
    for (const Event& event : trace_.list) step(event);
    return nanoseconds_since(start) / trace_.events;
  }

  double median_pass(int passes) {
    std::vector<double> times;
    while (passes--) times.push_back(pass());
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  // The time of each operation of one pass. With `scratch`, the GPU is kept busy filling it.
  std::vector<double> time_each(void* scratch = nullptr) {
    std::vector<double> times(trace_.events);
    for (size_t i = 0; i < trace_.events; ++i) {
      const Event& event = trace_.list[i];
      if (scratch && i % kChunkEvents == 0) check(cudaMemsetAsync(scratch, 0, kBusyBytes, streams_[event.stream]));
      const auto start = Clock::now();
      step(event);
      times[i] = nanoseconds_since(start);
    }
    check(cudaDeviceSynchronize());
    return times;
  }

  // One pass during which the GPU fills `scratch`, and stays kLateCalls fills behind.
  void late_pass(void* scratch) {
    for (size_t i = 0; i < trace_.events; ++i) {
      const Event& event = trace_.list[i];
      if (i % kChunkEvents == 0) {
        check(cudaMemsetAsync(scratch, 0, kBusyBytes, streams_[event.stream]));
        check(cudaEventCreateWithFlags(&late_.emplace_back(), cudaEventDisableTiming));
        check(cudaEventRecord(late_.back(), streams_[event.stream]));
        catch_up(kLateCalls);
      }
      step(event);
    }
  }

  // Waits until only `left` of those fills are.
  void catch_up(size_t left) {
    for (; late_.size() > left; late_.pop_front()) {
      check(cudaEventSynchronize(late_.front()));
      check(cudaEventDestroy(late_.front()));
    }
  }

  // Replays round and round, and returns the operations a nanosecond in the window after `from`.
  double rate(Clock::time_point from) {
    size_t next = 0;
    const auto play_until = [&](Clock::time_point end) {
      size_t done = 0;
      do {
        const size_t count = std::min(kChunkEvents, trace_.events - next);
        for (const Event& event : std::span(trace_.list).subspan(next, count)) step(event);
        next = (next + count) % trace_.events;
        done += count;
      } while (Clock::now() < end);
      return done;
    };
    play_until(from);
    const size_t done = play_until(from + kThreadWindow);
    return done / nanoseconds_since(from);
  }

 private:
  struct Block {
    void* address;
    const Event* made_by;
  };
  Contestant& contestant_;
  const Trace& trace_;
  Streams streams_;
  std::vector<Block> live_;
  std::deque<cudaEvent_t> late_;
};

template <class Contestant>
class Bench {
 public:
  explicit Bench(std::string name) : name_(std::move(name)), streams_(kMostThreads) {
    check(cudaSetDevice(0));
    for (cudaStream_t& stream : streams_) check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaMalloc(&scratch_, kBusyBytes));
  }

  void measure(const std::string& what, const Trace& trace) {
    if (what == "traces") return traces(trace);
    if (what == "warm") return warm(trace);
    if (what == "loads") return loads(trace);
    if (what == "footprint") return footprint(trace);
    if (what == "fresh") return fresh(trace);
    if (what == "fresh-budget") return fresh_budget(trace);
    if (what == "legacy") return legacy(trace);
    if (what == "budget") return budget(trace);
    if (what != "threads") throw std::runtime_error("no such measure");
    if (trace.name != "bert-serve-1") return;
    for (size_t count : {size_t{1}, size_t{4}, kMostThreads}) threads(trace, count);
  }

 private:
  Streams first_streams(size_t count) const { return {streams_.begin(), streams_.begin() + count}; }

  void row(const std::string& measure, const std::string& column, double value) const {
    std::printf("%s\t%s\t%s\t%f\n", measure.c_str(), name_.c_str(), column.c_str(), value);
    std::fflush(stdout);
  }

  void tail(const std::string& measure, const Trace& trace, std::vector<double> times) const {
    std::ranges::sort(times);
    row(measure + "-p999", trace.name, times[times.size() * 999 / 1000]);
    row(measure + "-max", trace.name, times.back());
  }

  void traces(const Trace& trace) {
    const Streams streams = first_streams(trace.streams);
    Contestant contestant(trace.peak_live_bytes, 0);
    Player player(contestant, trace, streams);
    tail("cold", trace, player.time_each());
    player.median_pass(kSettlingPasses);
    row("warm", trace.name, player.median_pass(kTimedPasses));
    tail("warm", trace, player.time_each());
    tail("busy", trace, player.time_each(scratch_));
  }

  void warm(const Trace& trace) {
    Contestant contestant(trace.peak_live_bytes, 0);
    Player player(contestant, trace, first_streams(trace.streams));
    player.median_pass(1 + kSettlingPasses);
    row("warm", trace.name, player.median_pass(kTimedPasses));
  }

  // These loads are made to fragment, so running out is a result, and has no row.
  void loads(const Trace& trace) {
    if_it_fits("load-warm", trace, [&] {
      Contestant contestant(trace.peak_live_bytes, 0);
      Player player(contestant, trace, first_streams(trace.streams));
      const std::vector<double> times = player.time_each();
      row("load-cold", trace.name, std::reduce(times.begin(), times.end()) / 1e6);
      row("load-max", trace.name, std::ranges::max(times) / 1e6);
      player.median_pass(kSettlingPasses);
      return player.median_pass(kTimedPasses);
    });
    if_it_fits("load-footprint", trace, [&] {
      Contestant contestant(0, 0);
      Player(contestant, trace, first_streams(trace.streams)).median_pass(kFootprintPasses);
      return static_cast<double>(contestant.peak_reserved_bytes()) / trace.peak_live_bytes;
    });
  }

  template <class Play>
  void held_after(const std::string& measure, const Trace& trace, Play play) {
    Contestant contestant(0, 0);
    Player player(contestant, trace, first_streams(trace.streams));
    play(player);
    check(cudaDeviceSynchronize());
    row(measure, trace.name, static_cast<double>(contestant.peak_reserved_bytes()) / trace.peak_live_bytes);
  }

  void footprint(const Trace& trace) {
    held_after("footprint", trace, [](auto& player) { player.median_pass(kFootprintPasses); });
    if (trace.streams == 1) return;
    held_after("footprint-busy", trace, [&](auto& player) {
      for (int pass = 0; pass < kFootprintPasses; ++pass) player.late_pass(scratch_);
      player.catch_up(0);
    });
  }

  void fresh(const Trace& trace) {
    held_after("fresh-footprint", trace, [&](auto& player) { row("fresh", trace.name, player.pass()); });
  }

  // The budget is the least that one pass needs, so running out later is a result, and has no row.
  template <class Measure>
  void if_it_fits(const std::string& measure, const Trace& trace, Measure value) try {
    row(measure, trace.name, value());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ran out: %s %s %s: %.80s\n", name_.c_str(), measure.c_str(), trace.name.c_str(), error.what());
  }

  void fresh_budget(const Trace& trace) {
    Contestant contestant(trace.peak_live_bytes, trace.torch_budget_bytes);
    Player player(contestant, trace, first_streams(trace.streams));
    if_it_fits("fresh-budget", trace, [&] { return player.pass(); });
  }

  void legacy(const Trace& trace) {
    Streams streams = first_streams(trace.streams);
    streams[0] = nullptr;
    Contestant contestant(trace.peak_live_bytes, 0);
    Player player(contestant, trace, streams);
    player.median_pass(kWarmUpPasses);
    row("legacy", trace.name, player.median_pass(kLegacyPasses));
  }

  void budget(const Trace& trace) {
    const Streams streams = first_streams(trace.streams);
    const auto start = Clock::now();
    Contestant contestant(trace.peak_live_bytes, trace.torch_budget_bytes);
    Player player(contestant, trace, streams);
    player.pass();
    row("budget-torch", trace.name, nanoseconds_since(start) / 1e6);
    if_it_fits("budget-torch-warm", trace, [&] { return player.median_pass(kBudgetPasses); });
  }

  void threads(const Trace& trace, size_t count) {
    const Streams streams = first_streams(count);
    Contestant contestant(count * trace.peak_live_bytes, 0);
    for (cudaStream_t stream : streams) Player(contestant, trace, {stream}).pass();
    const auto from = Clock::now() + kThreadWarmUp * static_cast<int>(count);
    std::vector<std::future<double>> rates;
    for (cudaStream_t stream : streams) {
      rates.push_back(std::async(std::launch::async, [&, stream] {
        check(cudaSetDevice(0));
        return Player(contestant, trace, {stream}).rate(from);
      }));
    }
    double total = 0;
    for (auto& rate : rates) total += rate.get();
    row("threads", std::to_string(count), total * 1e3);
  }

  std::string name_;
  Streams streams_;
  void* scratch_ = nullptr;
};

// Runs each measure on each trace, and goes on after one fails.
template <class Contestant>
int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: PROGRAM NAME EVENTS_DIR MEASURE...");
  std::vector<Trace> traces;
  for (const auto& entry : std::filesystem::directory_iterator(argv[2])) traces.emplace_back(entry.path());
  std::ranges::sort(traces, {}, &Trace::name);
  Bench<Contestant> bench(argv[1]);
  int status = 0;
  for (const char* what : std::span(argv + 3, argv + argc)) {
    for (const Trace& trace : traces) {
      try {
        bench.measure(what, trace);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s %s %s: %.200s\n", argv[1], what, trace.name.c_str(), error.what());
        status = 1;
      }
    }
  }
  return status;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}

}  // namespace replay
