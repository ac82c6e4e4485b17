#include "kernels/cuda/launch.cuh"
#include "kernels/ragged/tables.h"

namespace moeroute::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// The first blocks have a level each, and the others the routes.
__global__ void __launch_bounds__(kThreads) RaggedKernel(const __grid_constant__ RaggedArgs args) {
  auto* const warp_sums = reinterpret_cast<int32_t*>(SharedMemory());
  const int level = blockIdx.x, warp = Warp();
  AwaitEarlierKernels();
  if (level >= kRaggedLevels) {
    const int route = (level - kRaggedLevels) * kThreads + threadIdx.x;
    if (route < args.routes) InvertRoute(args, route);
    return;
  }
  int32_t total = 0;
  for (int first = 0; first <= args.experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int32_t count = CountAt(args, level, expert);
    const int32_t through_mine = SumThroughLane(count);
    if (first > 0) __syncthreads();
    if (Lane() == kWarpSize - 1) warp_sums[warp] = through_mine;
    __syncthreads();
    const int32_t sum = Lane() < kWarps ? warp_sums[Lane()] : 0;
    const int32_t end =
        total + __reduce_add_sync(kAllLanes, Lane() < warp ? sum : 0) + through_mine;
    if (expert <= args.experts) WriteExpert(args, level, expert, end - count, count);
    total += __reduce_add_sync(kAllLanes, sum);
  }
  for (uint32_t tile = total + threadIdx.x; level > 0 && tile < args.tiles_pitch; tile += kThreads)
    TilesAt(args, level)[tile] = -1;
}

}  // namespace

cudaError_t LoadRaggedKernel(const GpuInfo& gpu) { return LoadKernels(gpu, RaggedKernel); }

cudaError_t LaunchRagged(const RaggedArgs& args, const Queue& queue) {
  return Launch(RaggedKernel, {kRaggedLevels + CeilDiv(args.routes, kThreads), kWarps, 4 * kWarps},
                queue, args);
}

}  // namespace moeroute::kernels
