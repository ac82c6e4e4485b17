#include "kernels/route/fused_cuda.h"

#include <algorithm>

#include "kernels/group/block_group.cuh"
#include "kernels/route/tuning.h"
#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {
namespace {

// Shared memory holds the grouping's tables, and then each warp's selection storage.
struct FusedLayout {
  RowLayout row;
  Tiling tiling;
  int32_t rows_per_block;
  int32_t warps_offset;
  int32_t warp_bytes;
};

// Gives every block of the cluster this one's ids, from `first` to `end`.
__device__ __forceinline__ void ShareIds(int32_t* ids, int first, int end) {
  __syncthreads();
  AwaitStarts();
  const int block = threadIdx.x / kWarpSize;
  static_assert(kClusterBlocks <= kMinGroupWarps);
  if (block < kClusterBlocks && block != blockIdx.x) {
    int32_t* theirs = InBlock(block, ids);
#pragma unroll 4
    for (int i = first + Lane(); i < end; i += kWarpSize) theirs[i] = ids[i];
  }
  SyncCluster();
}

// Each block selects a run of rows. Then each ranks all the routes, and writes its share.
template <int kPerLane>
__global__ void __launch_bounds__(kMaxGroupWarps* kWarpSize)
    FusedKernel(const FusedLayout layout, const __grid_constant__ SelectArgs select,
                const __grid_constant__ GroupStages groups) {
  if (gridDim.x > 1) AnnounceStart();
  const int routes = layout.tiling.tile_routes;
  const BlockGrouper grouper(layout.tiling, SharedMemory(), 0, routes);
  const int warp = Warp();
  Row<kPerLane> selector(select, layout.row,
                         SharedMemory(layout.warps_offset + warp * layout.warp_bytes));
  const int first_row = blockIdx.x * layout.rows_per_block;
  const int end_row = min(first_row + layout.rows_per_block, select.rows);
  grouper.Clear();
  AwaitEarlierKernels();

  WriteRows(select, selector, first_row + warp, blockDim.x / kWarpSize, end_row, grouper.ids());
#pragma unroll 1
  for (int stage = 0; stage < groups.count; ++stage) {
    const GroupArgs& args = groups.stages[stage];
    if (stage > 0) {
      __syncthreads();
      grouper.Clear();
    }
    // The last warps have the fewest rows, or none, so for the first stage this overlaps selection.
    FillOutputs(args);
    grouper.LoadMap(args);
    if (stage == 0 && gridDim.x > 1)
      ShareIds(grouper.ids(), first_row * select.columns, end_row * select.columns);
    grouper.GroupOnlyTile(args, routes);
  }
}

}  // namespace

cudaError_t LoadFusedKernels(const GpuInfo& gpu) {
  return LoadEveryTuning(gpu, [](auto per_lane) { return FusedKernel<per_lane()>; });
}

std::optional<cudaError_t> TryLaunchFused(const SelectArgs& select, const GroupStages& groups,
                                          const Queue& queue) {
  const int routes = select.rows * select.columns;
  const int blocks = queue.gpu.has_clusters && select.rows > kRowsForOneBlock ? kClusterBlocks : 1;
  if (routes == 0 || routes > kRoutesForOneLaunch ||
      select.rows > (blocks > 1 ? kMaxFusedRows : kMaxGroupWarps)) {
    return std::nullopt;
  }
  const int rows_per_block = CeilDiv(select.rows, blocks);
  const int buckets = std::ranges::max_element(groups, {}, &GroupArgs::buckets)->buckets;
  const int warps = WarpsFor(std::max(routes, rows_per_block * kWarpSize), buckets);
  const RowLayout row = ChooseRowLayout(select);
  const Tiling tiling(routes, warps, buckets);
  return WithPerLane(row.tuning, [&](auto per_lane) -> std::optional<cudaError_t> {
    const FusedLayout layout = {row, tiling, rows_per_block, tiling.SharedBytes(),
                                Row<per_lane()>::SharedBytes(select)};
    const int bytes = layout.warps_offset + std::min(warps, rows_per_block) * layout.warp_bytes;
    if (bytes > queue.gpu.max_shared_bytes) return std::nullopt;
    return Launch(FusedKernel<per_lane()>, {blocks, warps, bytes, true}, queue, layout, select,
                  groups);
  });
}

}  // namespace moeroute::kernels
