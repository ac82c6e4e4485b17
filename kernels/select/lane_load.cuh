#pragma once

#include "kernels/element.h"

namespace moeroute::kernels {

// Loads `count` consecutive values as float32, and zeros after them. `aligned` promises that the
// address and `count` are both multiples of four elements.
template <int kSize>
__device__ __forceinline__ void LoadLane(const Floats& from, int64_t first, int count, bool aligned,
                                         float (&to)[kSize]) {
  if (from.dtype == DType::kFloat32) {
    const float* values = static_cast<const float*>(from.data) + first;
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        const float4 four = i < count ? *reinterpret_cast<const float4*>(values + i) : float4{};
        to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) to[i] = i < count ? values[i] : 0.0F;
    }
    return;
  }

  const uint16_t* values = static_cast<const uint16_t*>(from.data) + first;
  uint32_t pairs[kSize / 2];
  if (aligned) {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const uint2 four = i < count ? *reinterpret_cast<const uint2*>(values + i) : uint2{};
      pairs[i / 2] = four.x, pairs[i / 2 + 1] = four.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      pairs[i / 2] = (i < count ? values[i] : 0U) | (i + 1 < count ? values[i + 1] : 0U) << 16;
    }
  }
  if (from.dtype == DType::kBfloat16) {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      to[i] = __uint_as_float(pairs[i / 2] << 16);
      to[i + 1] = __uint_as_float(pairs[i / 2] & 0xFFFF0000U);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      to[i] = WidenFloat16(static_cast<uint16_t>(pairs[i / 2]));
      to[i + 1] = WidenFloat16(static_cast<uint16_t>(pairs[i / 2] >> 16));
    }
  }
}

}  // namespace moeroute::kernels
