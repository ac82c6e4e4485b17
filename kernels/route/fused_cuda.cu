#include "kernels/route/fused_cuda.h"

#include "kernels/route/fused.cuh"

namespace moeroute::kernels {
namespace {

template <class T, bool kForLane>
__global__ void __launch_bounds__(kMaxGroupWarps* kWarpSize)
    FusedKernel(FusedLayout layout, SelectArgs select, const __grid_constant__ GroupStages groups) {
  constexpr bool kPlain = T::kTuning.specialised();
  T::template Assume<kForLane>(select, layout.row);
  const AllGather gather(SharedMemory());
  const int routes = layout.tiling.tile_routes;
  const BlockGrouper grouper(layout.tiling, SharedMemory(kAllGatherBytes), 0, routes);
  const int warp = Warp();
  char* const shared = SharedMemory(layout.warps_offset + warp * layout.warp_bytes);
  const int first_row = blockIdx.x * layout.rows_per_block;
  const int end_row = min(first_row + layout.rows_per_block, select.rows);
  grouper.Clear();
  AwaitEarlierKernels();
  if (SwitchedOff(select.only_if)) return;

  const int row = first_row + warp;
  typename T::Row selector(select, layout.row, shared, min(row, select.rows - 1));
  PrepareStage(grouper, Assuming<kPlain>(groups.stages[0]));  // While the logits load.
  if (row < end_row) T::Write(select, selector, row, grouper.ids(), &layout.row);
  gather.AwaitOtherBlocks();
  gather.Run(grouper.ids(), routes, first_row * select.columns, end_row * select.columns, 0);
  GroupAll<kPlain>(grouper, groups, routes);
}

template <class T>
auto FusedKernelFor(bool lane) {
  return lane ? FusedKernel<T, T::kTuning.specialised()> : FusedKernel<T, false>;
}

}  // namespace

cudaError_t LoadFusedKernels(const GpuInfo& gpu) {
  const auto load = [&](bool lane) {
    return LoadEveryTuning(gpu, [lane]<class T>(T) { return FusedKernelFor<T>(lane); });
  };
  const cudaError_t error = load(false);
  return error != cudaSuccess ? error : load(true);
}

std::optional<cudaError_t> TryLaunchFused(const SelectArgs& select, const GroupStages& groups,
                                          const Queue& queue) {
  const int blocks = queue.gpu.has_clusters && select.rows > kRowsForOneBlock ? kClusterBlocks : 1;

  const auto layout =
      FusedLayout::For(AsIfLocal(select), groups, queue.gpu, blocks, 0, kAllGatherBytes);
  if (!layout) return std::nullopt;
  return WithTuning(layout->row.tuning, [&]<class T>(T) {
    return Launch(FusedKernelFor<T>(IsForLane(select)),
                  {blocks, layout->warps, layout->SharedBytes(), true}, queue, *layout, select,
                  groups);
  });
}

}  // namespace moeroute::kernels
