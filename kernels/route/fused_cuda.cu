#include "kernels/route/fused_cuda.h"

#include <algorithm>

#include "kernels/cuda/cluster.cuh"
#include "kernels/group/block_group.cuh"
#include "kernels/route/tuning.h"
#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {
namespace {

// Shared memory holds AllGather's word, the grouping's tables, and each warp's selection storage.
constexpr int kTablesOffset = 16;

struct FusedLayout {
  RowLayout row;
  Tiling tiling;
  int32_t rows_per_block;
  int32_t warps_offset;
  int32_t warp_bytes;
};

// Each warp selects a row. Then each ranks all the routes, and writes its share. With a
// specialised selection, the only stage is a plain alignment.
template <class T>
__global__ void __launch_bounds__(kMaxGroupWarps* kWarpSize)
    FusedKernel(FusedLayout layout, SelectArgs select, const __grid_constant__ GroupStages groups) {
  constexpr bool kPlain = T::kTuning.specialised();
  T::Assume(select, layout.row);
  const AllGather gather(SharedMemory());
  const int routes = layout.tiling.tile_routes;
  const BlockGrouper grouper(layout.tiling, SharedMemory(kTablesOffset), 0, routes);
  const int warp = Warp();
  char* const shared = SharedMemory(layout.warps_offset + warp * layout.warp_bytes);
  const int first_row = blockIdx.x * layout.rows_per_block;
  const int end_row = min(first_row + layout.rows_per_block, select.rows);
  grouper.Clear();
  AwaitEarlierKernels();
  if (SwitchedOff(select.only_if)) return;

  const auto prepare = [&](const GroupArgs& args) {
    FillOutputs(args);
    grouper.LoadMap(args);
  };
  const int row = first_row + warp;
  typename T::Row selector(select, layout.row, shared, min(row, select.rows - 1));
  prepare(Assuming<kPlain>(groups.stages[0]));  // While the logits load.
  if (row < end_row) T::Write(select, selector, row, grouper.ids());
  gather.Run(grouper.ids(), routes, first_row * select.columns, end_row * select.columns);
#pragma unroll 1
  for (int stage = 0; stage < (kPlain ? 1 : groups.count); ++stage) {
    const GroupArgs args = Assuming<kPlain>(groups.stages[stage]);
    if (stage > 0) {
      __syncthreads();
      grouper.Clear();
      prepare(args);
    }
    if (args.weights != nullptr && gridDim.x > 1)
      SyncCluster();  // Other blocks wrote most of them.
    grouper.GroupOnlyTile(args, routes);
  }
}

}  // namespace

cudaError_t LoadFusedKernels(const GpuInfo& gpu) {
  return LoadEveryTuning(gpu, []<class T>(T) { return FusedKernel<T>; });
}

std::optional<cudaError_t> TryLaunchFused(const SelectArgs& select, const GroupStages& groups,
                                          const Queue& queue) {
  const int routes = select.rows * select.columns;
  const int blocks = queue.gpu.has_clusters && select.rows > kRowsForOneBlock ? kClusterBlocks : 1;
  static_assert(kMaxFusedRows <= kClusterBlocks * kMaxGroupWarps, "a warp takes one row");
  static_assert(kClusterBlocks <= kMinGroupWarps, "AllGather needs a warp for each block");
  if (routes == 0 || routes > kRoutesForOneLaunch ||
      select.rows > (blocks > 1 ? kMaxFusedRows : kMaxGroupWarps)) {
    return std::nullopt;
  }
  const int rows_per_block = CeilDiv(select.rows, blocks);
  const int buckets = std::ranges::max_element(groups, {}, &GroupArgs::buckets)->buckets;
  const int warps = WarpsFor(std::max(routes, rows_per_block * kWarpSize), buckets);
  const RowLayout row =
      ChooseRowLayout(select, groups.count == 1 && IsPlainAlignment(groups.stages[0]));
  const Tiling tiling(routes, warps, buckets);
  return WithTuning(row.tuning, [&]<class T>(T) -> std::optional<cudaError_t> {
    const FusedLayout layout = {row, tiling, rows_per_block, kTablesOffset + tiling.SharedBytes(),
                                T::Row::SharedBytes(select)};
    const int bytes = layout.warps_offset + rows_per_block * layout.warp_bytes;
    if (bytes > queue.gpu.max_shared_bytes) return std::nullopt;
    return Launch(FusedKernel<T>, {blocks, warps, bytes, true}, queue, layout, select, groups);
  });
}

}  // namespace moeroute::kernels
