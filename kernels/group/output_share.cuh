// Shares out a grouping's outputs among the blocks of a grid, in pieces that a warp stores at once.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/group/group.h"
#include "kernels/group/tuning.h"

namespace moeroute::kernels {

inline constexpr uint32_t kPieceBytes = sizeof(int4) * kWarpSize;

// Whether an element is in this block's share. The grid's size must be a power of two.
struct InOwnShare {
  template <class T>
  __device__ bool operator()(const T* array, int32_t index) const {
    const uint32_t byte = reinterpret_cast<uintptr_t>(array) % sizeof(int4) + index * sizeof(T);
    return (byte / kPieceBytes & (gridDim.x - 1)) == blockIdx.x;
  }
};

struct Anywhere {
  __device__ bool operator()(const void* /*array*/, int32_t /*index*/) const { return true; }
};

// Fills this block's share. `word` holds the value in each of its elements.
template <class T>
__device__ __forceinline__ void FillOwnShare(T* array, int32_t count, int32_t word) {
  constexpr int kPerStore = sizeof(int4) / sizeof(T);
  const int before =
      static_cast<int>(reinterpret_cast<uintptr_t>(array) % sizeof(int4) / sizeof(T));
  // The first warps have the most else to do.
  const int warp = static_cast<int>(blockDim.x - 1 - threadIdx.x) / kWarpSize;
#pragma unroll 1
  for (int first = ((warp * gridDim.x + blockIdx.x) * kWarpSize + Lane()) * kPerStore - before;
       first < count; first += gridDim.x * blockDim.x * kPerStore) {
    if (MOEROUTE_MOSTLY(first >= 0 && first + kPerStore <= count)) {
      *reinterpret_cast<int4*>(array + first) = {word, word, word, word};
    } else {
#pragma unroll 1
      for (int i = max(first, 0); i < min(first + kPerStore, count); ++i)
        array[i] = static_cast<T>(word);
    }
  }
}

// Gives this block's share of the outputs the values that stand where no route lands.
__device__ __forceinline__ void FillOutputs(const GroupArgs& args) {
  if (MOEROUTE_MOSTLY(args.sorted != nullptr)) {
    FillOwnShare(args.sorted, args.sorted_capacity, SortedPadding(args));
    const bool permutes = args.positions != nullptr;
    FillOwnShare(permutes ? args.positions : args.block_experts,
                 permutes ? args.routes : args.block_capacity, -1);
  } else if (args.membership != nullptr) {
    FillOwnShare(args.membership, args.rows * args.buckets, 0);
  }
}

// A power of two of blocks to share a grouping's outputs.
inline int BlocksForOutputs(const GroupArgs& args) {
  // A scattered route costs about as much as a store of 16 bytes.
  const int64_t bytes = int64_t{4} * args.sorted_capacity +
                        (PlacesRoutes(args) ? 16 * args.routes : 0) +
                        (args.membership != nullptr ? args.rows * args.buckets : 0);
  return static_cast<int>(std::bit_ceil<uint64_t>(
      std::min<int64_t>(CeilDiv<int64_t>(bytes, kOutputBytesPerBlock), kMaxOutputBlocks)));
}

}  // namespace moeroute::kernels
