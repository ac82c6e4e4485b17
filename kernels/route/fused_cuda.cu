#include "kernels/route/fused_cuda.h"

#include <algorithm>

#include "kernels/group/block_group.cuh"
#include "kernels/route/tuning.h"
#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {
namespace {

// Shared memory holds the grouping's tables, the block's ids, and each warp's selection storage.
struct FusedLayout {
  RowLayout row;
  Tiling tiling;
  int32_t rows_per_block;
  int32_t ids_offset;
  int32_t warps_offset;
  int32_t warp_bytes;
};

// Each block selects a run of rows; their routes are its tile.
template <int kPerLane>
__global__ void __launch_bounds__(kMaxGroupWarps* kWarpSize)
    FusedKernel(const FusedLayout layout, const __grid_constant__ SelectArgs select,
                const __grid_constant__ GroupStages groups) {
  const BlockGrouper grouper(layout.tiling, SharedMemory());
  auto* ids = reinterpret_cast<int32_t*>(SharedMemory() + layout.ids_offset);
  const int warp = Warp();
  WarpSelector<kPerLane> selector(select, layout.row, layout.warps_offset + warp * layout.warp_bytes);
  const int first_row = blockIdx.x * layout.rows_per_block;
  grouper.Clear();
  if (gridDim.x > 1) SyncCluster();
  AwaitEarlierKernels();

  // The last warps have the fewest rows, or none, so their share of the fill overlaps selection.
  selector.WriteRows(first_row + warp, blockDim.x / kWarpSize,
                     min(first_row + layout.rows_per_block, select.rows), ids, first_row);
#pragma unroll 1
  for (int stage = 0; stage < groups.count; ++stage) {
    const GroupArgs& args = groups.stages[stage];
    FillOutputs(args);
    if (stage > 0 && gridDim.x > 1) SyncCluster();
    __syncthreads();
    if (stage > 0) grouper.Clear();
    Tickets tickets;
    grouper.ReadBuckets(args, ids - first_row * select.columns, args.routes, tickets);
    grouper.GroupInCluster(args, args.routes, tickets);
  }
}

}  // namespace

cudaError_t LoadFusedKernels(const GpuInfo& gpu) {
  return LoadEveryTuning(gpu, [](auto per_lane) { return FusedKernel<per_lane()>; });
}

std::optional<cudaError_t> TryLaunchFused(const SelectArgs& select, const GroupStages& groups,
                                          const Queue& queue) {
  if (select.rows == 0 || select.rows > (queue.gpu.has_clusters ? kMaxFusedRows : kMaxGroupWarps)) {
    return std::nullopt;
  }
  const int blocks = queue.gpu.has_clusters && select.rows > kRowsForOneBlock ? kMaxClusterBlocks : 1;
  const int rows_per_block = CeilDiv(select.rows, blocks);
  const int tile_routes = rows_per_block * select.columns;
  const int buckets = std::ranges::max_element(groups, {}, &GroupArgs::buckets)->buckets;
  const RowLayout row = ChooseRowLayout(select);
  return WithPerLane(row.tuning, [&](auto per_lane) -> std::optional<cudaError_t> {
    const int wanted = std::max(rows_per_block, CeilDiv(buckets, kWarpSize));
    for (const int warps : {std::clamp(wanted, kMinGroupWarps, kMaxGroupWarps), kMinGroupWarps}) {
      FusedLayout layout = {row, Tiling(tile_routes, warps, buckets), rows_per_block};
      layout.ids_offset = layout.tiling.SharedBytes(blocks > 1 ? blocks : 0);
      layout.warps_offset = layout.ids_offset + AlignShared(4 * tile_routes);
      layout.warp_bytes = WarpSelector<per_lane()>::SharedBytes(select);
      const int bytes = layout.warps_offset + std::min(warps, rows_per_block) * layout.warp_bytes;
      if (layout.tiling.steps <= kMaxRoutesPerThread && bytes <= queue.gpu.max_shared_bytes) {
        return Launch(FusedKernel<per_lane()>, {blocks, warps, bytes, true}, queue, layout, select,
                      groups);
      }
    }
    return std::nullopt;
  });
}

}  // namespace moeroute::kernels
