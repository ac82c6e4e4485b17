// A whole route in one cluster. Each warp selects a row. Then each block ranks all the routes, and
// writes its share of the outputs.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/cuda/cluster.cuh"
#include "kernels/group/block_group.cuh"
#include "kernels/route/tuning.h"
#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {

// Shared memory holds AllGather's word, the grouping's tables, and each warp's selection storage.
inline constexpr int kAllGatherBytes = 16;

struct FusedLayout {
  // Nothing if the batch does not fit. The tables start at `offset` of shared memory.
  static std::optional<FusedLayout> For(const SelectArgs& select, const GroupStages& groups,
                                        const GpuInfo& gpu, int blocks, int min_warps, int offset) {
    static_assert(kMaxFusedRows <= kClusterBlocks * kMaxGroupWarps, "a warp takes one row");
    static_assert(kClusterBlocks <= kMinGroupWarps, "AllGather needs a warp for each block");
    const int routes = select.rows * select.columns;
    if (routes == 0 || routes > kRoutesForOneLaunch ||
        select.rows > (blocks > 1 ? kMaxFusedRows : kMaxGroupWarps)) {
      return std::nullopt;
    }
    const int rows_per_block = CeilDiv(select.rows, blocks);
    int buckets = 0;
    for (const GroupArgs& stage : groups) buckets = std::max(buckets, stage.buckets);
    const int warps =
        std::max(min_warps, WarpsFor(std::max(routes, rows_per_block * kWarpSize), buckets));
    const bool plain = groups.count <= 1 && std::ranges::all_of(groups, IsPlainAlignment);
    const RowLayout row = ChooseRowLayout(select, plain);
    const Tiling tiling(routes, warps, buckets);
    const int warp_bytes =
        WithTuning(row.tuning, [&]<class T>(T) { return T::Row::SharedBytes(select); });
    const FusedLayout layout = {row,        tiling, rows_per_block, offset + tiling.SharedBytes(),
                                warp_bytes, warps,  plain};
    if (layout.SharedBytes() > gpu.max_shared_bytes) return std::nullopt;
    return layout;
  }

  int SharedBytes() const { return warps_offset + rows_per_block * warp_bytes; }

  RowLayout row;
  Tiling tiling;
  int32_t rows_per_block;
  int32_t warps_offset;
  int32_t warp_bytes;
  int32_t warps;
  bool plain;  // There is at most one grouping, a plain alignment. Specialised selections need it.
};

// What a grouping needs before the ids are there, after BlockGrouper::Clear().
__device__ __forceinline__ void PrepareStage(const BlockGrouper& grouper, const GroupArgs& args) {
  FillOutputs(args);
  grouper.LoadMap(args);
}

// Once the block has all ids, and the first stage is prepared.
template <bool kPlain>
__device__ __forceinline__ void GroupAll(const BlockGrouper& grouper, const GroupStages& groups,
                                         int routes) {
#pragma unroll 1
  for (int stage = 0; stage < (kPlain ? 1 : groups.count); ++stage) {
    const GroupArgs args = Assuming<kPlain>(groups.stages[stage]);
    if (stage > 0) {
      __syncthreads();
      grouper.Clear();
      PrepareStage(grouper, args);
    }
    if (args.weights != nullptr && gridDim.x > 1)
      SyncCluster();  // Other blocks wrote most of them.
    grouper.GroupOnlyTile(args, routes);
  }
}

}  // namespace moeroute::kernels
