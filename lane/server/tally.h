// Counting a route's load on the device that holds its outputs, once it has been answered.
#pragma once

#include <atomic>

#include "kernels/element.h"

namespace moeroute::lane {

// The outputs are in a client's memory, so each index is read once and checked.
struct Tally {
  // The counters: these two, and then one for each expert.
  static constexpr int kAlignedRoutes = 0;
  static constexpr int kAlignedSlots = 1;  // With the padding.
  static constexpr int kExperts = 2;

  // `Outputs` is Route's, whose header is not for kernels.
  template <class Outputs>
  Tally WithOutputs(const Outputs& out) const {
    Tally tally = *this;
    tally.ids = {out.ids.data, out.ids.dtype};
    tally.routes = static_cast<int32_t>(out.ids.size());
    tally.sorted_token_ids = static_cast<const int32_t*>(out.sorted_token_ids.data);
    tally.num_tokens_post_pad = static_cast<const int32_t*>(out.num_tokens_post_pad.data);
    tally.capacity = static_cast<int32_t>(out.sorted_token_ids.size());
    return tally;
  }

  // As one of `threads`. On a GPU they are whole warps. On the host one thread at a time counts.
  MOEROUTE_SHARED void Count(int thread, int threads) const {
    if (counters == nullptr) return;
    uint32_t aligned = 0;
    for (int route = thread; route < routes && (experts > 0 || aligns_every_id); route += threads) {
      const int32_t id = ids.Below(INT32_MAX, route);
      if (id >= 0 && id < experts) Add(kExperts + id, 1);
      aligned += id >= 0 && aligns_every_id;
    }
    if (num_tokens_post_pad == nullptr) return;
    const int32_t slots = *static_cast<const volatile int32_t*>(num_tokens_post_pad);
    for (int slot = thread; !aligns_every_id && slot < slots && slot < capacity; slot += threads)
      aligned += sorted_token_ids[slot] != routes;
#ifdef __CUDA_ARCH__
    aligned = __reduce_add_sync(0xFFFFFFFF, aligned);
#endif
    if (thread % 32 == 0 && aligned != 0) Add(kAlignedRoutes, aligned);
    if (thread == 0) Add(kAlignedSlots, static_cast<uint32_t>(slots));
  }

  MOEROUTE_SHARED void Add(int counter, uint32_t amount) const {
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(counters + counter), amount);
#else
    std::atomic_ref(counters[counter]).store(counters[counter] + amount, std::memory_order_relaxed);
#endif
  }

  uint64_t* counters = nullptr;  // Null to count nothing.
  kernels::Integers ids;
  int32_t routes = 0;
  int32_t experts = 0;
  bool aligns_every_id = false;  // Then the slots need not be read.
  const int32_t* sorted_token_ids = nullptr;
  const int32_t* num_tokens_post_pad = nullptr;
  int32_t capacity = 0;
};

}  // namespace moeroute::lane
