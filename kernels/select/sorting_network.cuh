#pragma once

#include <cstdint>
#include <utility>

namespace moeroute::kernels {

// Batcher's odd-even merge sort, for any size.
struct SortingNetwork {
  constexpr explicit SortingNetwork(int n) {
    for (int run = 1; run < n; run *= 2) {
      for (int gap = run; gap >= 1; gap /= 2) {
        for (int start = gap % run; start + gap < n; start += 2 * gap) {
          for (int i = start; i < start + gap && i + gap < n; ++i) {
            if (i / (2 * run) != (i + gap) / (2 * run)) continue;
            low[size] = i;
            high[size++] = i + gap;
          }
        }
      }
    }
  }

  int size = 0;
  int low[192] = {};
  int high[192] = {};
};

__device__ __forceinline__ void OrderPair(int32_t& first, int32_t& second) {
  const int32_t larger = max(first, second);
  second = min(first, second);
  first = larger;
}

template <int kLow, int kHigh>
__device__ __forceinline__ void OrderPair(int32_t* keys) {
  OrderPair(keys[kLow], keys[kHigh]);
}

template <int kSize, int... kSteps>
__device__ __forceinline__ void RunNetwork(int32_t* keys, std::integer_sequence<int, kSteps...>) {
  constexpr SortingNetwork kNetwork(kSize);
  (OrderPair<kNetwork.low[kSteps], kNetwork.high[kSteps]>(keys), ...);
}

// Sorts registers, largest first.
template <int kSize>
__device__ __forceinline__ void SortDescending(int32_t (&keys)[kSize]) {
  RunNetwork<kSize>(keys, std::make_integer_sequence<int, SortingNetwork(kSize).size>());
}

// Of two sorted runs, whose size is a power of two, leaves the larger half in `best`, sorted.
template <int kSize>
__device__ __forceinline__ void KeepBest(int32_t (&best)[kSize], const int32_t (&others)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) best[i] = max(best[i], others[kSize - 1 - i]);
#pragma unroll
  for (int gap = kSize / 2; gap > 0; gap /= 2) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if ((i & gap) == 0) OrderPair(best[i], best[i | gap]);
    }
  }
}

}  // namespace moeroute::kernels
