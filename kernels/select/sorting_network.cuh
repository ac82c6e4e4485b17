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

template <int kLow, int kHigh>
__device__ __forceinline__ void OrderPair(int32_t* keys) {
  const int32_t larger = max(keys[kLow], keys[kHigh]);
  keys[kHigh] = min(keys[kLow], keys[kHigh]);
  keys[kLow] = larger;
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

}  // namespace moeroute::kernels
