// PyTorch's own allocator settings: PYTORCH_CUDA_ALLOC_CONF, its run-time form, and related variables.
// PyTorch's parser reads them as ever, and cupool asks it for the values.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/env.h>

#include <atomic>
#include <string>
#include <utility>

#include "hooks.h"

namespace cupool::settings {

using c10::CachingAllocator::AcceleratorAllocatorConfig;
using c10::cuda::CUDACachingAllocator::AllocatorConfigInfo;
using c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig;

// PyTorch's parser asserts that `backend:` is the allocator's name. So while it runs on this thread,
// cupool answers with the name of the allocator that it has replaced.
inline thread_local bool is_parsing = false;

struct Parsing {
  ~Parsing() { is_parsing = was_parsing; }

  bool was_parsing = std::exchange(is_parsing, true);
};

// Whether the user has set `expandable_segments`. PyTorch's flag cannot tell False from unset.
inline std::atomic<bool> has_chosen_segments = false;

inline void note_text(const std::string &text) {
  c10::CachingAllocator::ConfigTokenizer tokens(text);
  for (size_t i = 0; i < tokens.size(); ++i) has_chosen_segments = has_chosen_segments || tokens[i] == "expandable_segments";
}

// Covers the settings that a program changes at run time.
inline void watch_parser() {
  auto &hook = AcceleratorAllocatorConfig::getConfigParserHook();
  if (hook) hook = [parse = hook](const std::string &text) { Parsing parsing; parse(text), note_text(text); };
}

// Has PyTorch read its variable, and turns expandable segments on unless the user has chosen.
//
// cupool's pages are expandable segments in all that a program can see, and PyTorch's own code asks
// this flag before it registers memory with NCCL. The only way to set the flag is a parse, which resets
// some other settings. So the user's last text is parsed again, which leaves the flag alone.
//
// This happens at the first use of CUDA, because a program may set the variable after `import torch`.
inline void start() {
  [[maybe_unused]] static bool is_started = [] {
    Parsing parsing;
    CUDAAllocatorConfig::instance();
    // A run-time change may have replaced the variable's text by now. PyTorch prefers the first name.
    auto variable = c10::utils::get_env("PYTORCH_CUDA_ALLOC_CONF");
    note_text(variable.value_or(c10::utils::get_env("PYTORCH_ALLOC_CONF").value_or("")));
    // With this variable, torch_memory_saver takes over every tensor through `cudaMalloc`.
    std::string saves_all = c10::utils::get_env("TMS_INIT_ENABLE").value_or("0");
    if (!has_chosen_segments && cupool_torch_maps_pages() && saves_all.find_first_of("1tTyY") == std::string::npos) {
      std::string text = AcceleratorAllocatorConfig::last_allocator_settings();
      AcceleratorAllocatorConfig::instance().parseArgs("expandable_segments:True");
      AcceleratorAllocatorConfig::instance().parseArgs(text);
    }
    return true;
  }();
}

// Whether ordinary tensors must have plain memory now.
inline bool wants_plain() { return !AcceleratorAllocatorConfig::use_expandable_segments(); }

// Whether each tensor must be a `cudaMalloc` of its own, so that a sanitizer sees its bounds.
inline bool forbids_caching() {
  static bool is_set = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true ||
                       c10::utils::check_env("PYTORCH_NO_HIP_MEMORY_CACHING") == true;
  return is_set;
}

// The settings as a snapshot gives them. Programs read them back from there, to restore them later.
inline AllocatorConfigInfo report() {
  AllocatorConfigInfo out{};
  out.expandable_segments = !wants_plain() && cupool_torch_maps_pages();
  out.last_allocator_settings = AcceleratorAllocatorConfig::last_allocator_settings();
  out.max_split_size = AcceleratorAllocatorConfig::max_split_size();
  out.garbage_collection_threshold = AcceleratorAllocatorConfig::garbage_collection_threshold();
  out.roundup_power2_divisions = AcceleratorAllocatorConfig::roundup_power2_divisions();
  out.release_lock_on_malloc = CUDAAllocatorConfig::release_lock_on_cudamalloc();
  out.graph_capture_record_stream_reuse = CUDAAllocatorConfig::graph_capture_record_stream_reuse();
  out.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
  out.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
#if CUPOOL_TORCH >= 213
  out.max_round_threshold = AcceleratorAllocatorConfig::pinned_max_round_threshold();
  out.max_cached_size = AcceleratorAllocatorConfig::pinned_max_cached_size();
#endif
  return out;
}

}  // namespace cupool::settings
