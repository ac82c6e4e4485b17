// The PTX of the gate's kernels.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/dtype.h"

namespace moeroute::kernels {

// A warp's sums += a @ b.T, for 16 rows of `a` and 8 of `b`; float32 stands for TF32. Lane l brings
// two words of the rows l / 4 and l / 4 + 8 of `a`, and of row l / 4 of `b`. It holds the sums of
// the first of those rows of `a` with rows l % 4 * 2 and the next of `b`, and then of the second.
template <DType kType>
__device__ __forceinline__ void MultiplyAdd(float4& sums, uint2 upper, uint2 lower, uint2 b) {
#define MOEROUTE_MMA(shape_and_types)                          \
  asm("mma.sync.aligned." shape_and_types                      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"            \
      "{%0,%1,%2,%3};"                                         \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))
  if constexpr (kType == DType::kBfloat16) MOEROUTE_MMA("m16n8k16.row.col.f32.bf16.bf16");
  if constexpr (kType == DType::kFloat16) MOEROUTE_MMA("m16n8k16.row.col.f32.f16.f16");
  if constexpr (kType == DType::kFloat32) MOEROUTE_MMA("m16n8k8.row.col.f32.tf32.tf32");
#undef MOEROUTE_MMA
}

// Two float32 values as three pairs of bfloat16 ones that add up to them, from the smallest.
struct Terms {
  static constexpr int kCount = 3;

  uint32_t at[kCount];
};

__device__ __forceinline__ Terms TermsOf(uint2 values) {
  const auto rest = [](uint32_t x) {
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & 0xFFFF0000));
  };
  Terms terms;
#pragma unroll
  for (int i = Terms::kCount - 1; i >= 0; --i) {
    terms.at[i] = __byte_perm(values.x, values.y, 0x7632);
    values = {rest(values.x), rest(values.y)};
  }
  return terms;
}

}  // namespace moeroute::kernels
