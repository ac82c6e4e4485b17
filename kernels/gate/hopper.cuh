// Hopper's copy engine, and the matrix product of a group of four warps.
#pragma once

#include <cuda.h>

#include "kernels/cuda/arrivals.cuh"
#include "kernels/gate/instructions.cuh"

namespace moeroute::kernels {

// Both work on boxes in shared memory, whose rows of 128 bytes are swizzled in runs of eight.
inline constexpr int kBoxRowBytes = 128;
inline constexpr int kBoxAlignment = 8 * kBoxRowBytes;

// What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void CopyBox(const CUtensorMap& matrix, int row, int column, char* to,
                                        const Arrivals& arrivals) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(SharedAddress(to)),
      "l"(&matrix), "r"(column), "r"(row), "r"(arrivals.address())
      : "memory");
}

// Like PrefetchToL2().
__device__ __forceinline__ void PrefetchBox(const CUtensorMap& matrix, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&matrix),
               "r"(column), "r"(row));
}

__device__ __forceinline__ void PrefetchMap(const CUtensorMap& matrix) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&matrix));
}

// clang-format off
#define MOEROUTE_NAMES_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define MOEROUTE_NAMES_32 MOEROUTE_NAMES_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define MOEROUTE_NAMES_48 MOEROUTE_NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define MOEROUTE_NAMES_64 MOEROUTE_NAMES_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define MOEROUTE_NAMES_80 MOEROUTE_NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define MOEROUTE_NAMES_128 MOEROUTE_NAMES_80 ",%43,%44,%45,%46,%47,%48,%49,%50" \
  ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define MOEROUTE_NAMES_160 MOEROUTE_NAMES_128 \
  ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82"
#define MOEROUTE_SUMS_8(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define MOEROUTE_SUMS_16(i) MOEROUTE_SUMS_8(i), MOEROUTE_SUMS_8(i + 1)
#define MOEROUTE_SUMS_32(i) MOEROUTE_SUMS_16(i), MOEROUTE_SUMS_16(i + 2)
#define MOEROUTE_SUMS_64(i) MOEROUTE_SUMS_32(i), MOEROUTE_SUMS_32(i + 4)
#define MOEROUTE_SUMS_48(i) MOEROUTE_SUMS_32(i), MOEROUTE_SUMS_16(i + 4)
#define MOEROUTE_SUMS_80(i) MOEROUTE_SUMS_64(i), MOEROUTE_SUMS_16(i + 8)
#define MOEROUTE_SUMS_128(i) MOEROUTE_SUMS_64(i), MOEROUTE_SUMS_64(i + 8)
#define MOEROUTE_SUMS_160(i) MOEROUTE_SUMS_128(i), MOEROUTE_SUMS_32(i + 16)
#define MOEROUTE_WGMMA(rows, type) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;" \
               "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type \
               " {" MOEROUTE_NAMES_##rows "}, %0, %1, adds, 1, 1, 0, 0; }" \
               : "+l"(a), "+l"(b), "+r"(adds), MOEROUTE_SUMS_##rows(0))
#define MOEROUTE_WGMMA_IF(rows) \
  if constexpr (8 * kDown == rows && kType == DType::kFloat16) MOEROUTE_WGMMA(rows, "f16"); \
  if constexpr (8 * kDown == rows && kType == DType::kBfloat16) MOEROUTE_WGMMA(rows, "bf16")
// This one has `a` in registers, which come after the sums.
#define MOEROUTE_WGMMA_FROM(rows, a_names) \
  if constexpr (8 * kDown == rows) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.bf16.bf16" \
                 " {" MOEROUTE_NAMES_##rows "}, {" a_names "}, %1, adds, 1, 1, 0; }" \
                 : "+l"(unused), "+l"(b), "+r"(adds), MOEROUTE_SUMS_##rows(0) \
                 : "r"(a[0].at[term]), "r"(a[1].at[term]), "r"(a[2].at[term]), "r"(a[3].at[term]))
// clang-format on

inline constexpr uint64_t kSwizzled = uint64_t{1} << 62 | uint64_t{kBoxAlignment / 16} << 32;

// Where the tensor cores find a box. Adding n moves that by 16 n bytes.
__device__ __forceinline__ uint32_t BoxAt(const char* box) {
  return 1 << 16 | SharedAddress(box) / 16 % (1 << 14);
}

// Starts sums = a @ b.T, for a box of 64 rows and one of 8 * kDown. Each of the group's warps has
// 16 rows of `a`, and its lanes hold their sums as for MultiplyAdd().
template <DType kType, int kDown>
__device__ __forceinline__ void StartProduct(float4 (&sums)[kDown], uint32_t box_a,
                                             uint32_t box_b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int byte = 0; byte < kBoxRowBytes; byte += 32) {
    uint64_t a = kSwizzled | (box_a + byte / 16);
    uint64_t b = kSwizzled | (box_b + byte / 16);
    int adds = byte;
    MOEROUTE_WGMMA_IF(16);
    MOEROUTE_WGMMA_IF(32);
    MOEROUTE_WGMMA_IF(48);
    MOEROUTE_WGMMA_IF(64);
    MOEROUTE_WGMMA_IF(80);
    MOEROUTE_WGMMA_IF(128);
    MOEROUTE_WGMMA_IF(160);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same for float32 `a` and bfloat16 `b`. `rows` are this warp's, in the first of two boxes.
template <int kDown>
__device__ __forceinline__ void StartSplitProduct(float4 (&sums)[kDown], const char* rows,
                                                  int box_bytes, uint32_t box_b) {
  constexpr int kSteps = 4;
  const int row = Lane() / 4, odd = row % 2;
  Terms terms[kSteps][4];
#pragma unroll
  for (int box = 0; box < 2; ++box) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto load = [&](int step) {
        const int place = (step * 4 + i / 2 * 2 + Lane() % 4 / 2) ^ row;
        return *reinterpret_cast<const uint2*>(rows + box * box_bytes +
                                               (row + i % 2 * 8) * kBoxRowBytes + place * 16 +
                                               Lane() % 2 * 8);
      };
      // Odd rows take the later step first, so that no bank is met twice.
      const uint2 one = load(odd), other = load(1 - odd);
      terms[2 * box][i] = TermsOf(odd != 0 ? other : one);
      terms[2 * box + 1][i] = TermsOf(odd != 0 ? one : other);
    }
  }
#pragma unroll
  for (int i = 0; i < kSteps * 4 * Terms::kCount; ++i)
    asm volatile("" : "+r"(terms[i % kSteps][i / kSteps % 4].at[i / kSteps / 4]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kSteps * Terms::kCount; ++i) {
    const int term = i % Terms::kCount;
    const Terms* const a = terms[i / Terms::kCount];
    uint64_t unused = 0;
    uint64_t b = kSwizzled | (box_b + i / Terms::kCount * 2);
    int adds = i;
    MOEROUTE_WGMMA_FROM(16, "%11,%12,%13,%14");
    MOEROUTE_WGMMA_FROM(32, "%19,%20,%21,%22");
    MOEROUTE_WGMMA_FROM(48, "%27,%28,%29,%30");
    MOEROUTE_WGMMA_FROM(64, "%35,%36,%37,%38");
    MOEROUTE_WGMMA_FROM(80, "%43,%44,%45,%46");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// For all but the last kLater that were started. Until then its sums and boxes are not the group's.
template <int kLater, int kDown>
__device__ __forceinline__ void AwaitProduct(float4 (&sums)[kDown]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
#pragma unroll
  for (int i = 0; i < kDown; ++i) asm volatile("" : MOEROUTE_SUMS_8(i));
}

}  // namespace moeroute::kernels
