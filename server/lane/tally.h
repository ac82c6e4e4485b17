// Counting a route's load on the device that holds its outputs, once it has been answered.
#pragma once

#include <atomic>

#include "kernels/element.h"

namespace moeroute::server {

// The outputs are in a client's memory, so each index is read once and checked.
struct Tally {
  // The counters: these two, and then one for each expert.
  static constexpr int kAlignedRoutes = 0;
  static constexpr int kAlignedSlots = 1;  // With the padding.
  static constexpr int kExperts = 2;

  // As one of `threads`. On a GPU they are whole warps.
  MOEROUTE_SHARED void Count(int thread, int threads) const {
    if (counters == nullptr) return;
    for (int route = thread; route < routes && experts > 0; route += threads) {
      const int32_t expert = ids.Below(experts, route);
      if (expert >= 0) Add(kExperts + expert, 1);
    }
    if (sorted_token_ids == nullptr) return;
    uint32_t aligned = 0;
    int slot = thread;
#ifndef __CUDA_ARCH__
    constexpr int kRun = 32;  // Of a fixed length, so that it is vectorised.
    for (; slot + kRun <= capacity; slot += kRun) {
      for (int i = 0; i < kRun; ++i) aligned += sorted_token_ids[slot + i] != routes;
    }
#endif
    for (; slot < capacity; slot += threads) aligned += sorted_token_ids[slot] != routes;
#ifdef __CUDA_ARCH__
    aligned = __reduce_add_sync(0xFFFFFFFF, aligned);
#endif
    if (thread % 32 == 0 && aligned != 0) Add(kAlignedRoutes, aligned);
    if (thread == 0) Add(kAlignedSlots, static_cast<uint32_t>(*num_tokens_post_pad));
  }

  MOEROUTE_SHARED void Add(int counter, uint32_t amount) const {
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(counters + counter), amount);
#else
    std::atomic_ref(counters[counter]).fetch_add(amount, std::memory_order_relaxed);
#endif
  }

  uint64_t* counters = nullptr;  // Null to count nothing.
  kernels::Integers ids;
  int32_t routes = 0;
  int32_t experts = 0;
  const int32_t* sorted_token_ids = nullptr;
  const int32_t* num_tokens_post_pad = nullptr;
  int32_t capacity = 0;
};

}  // namespace moeroute::server
