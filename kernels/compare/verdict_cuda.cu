#include "kernels/compare/verdict_cuda.h"

#include "kernels/cuda/launch.cuh"

namespace moeroute::kernels {
namespace {

constexpr int kWarps = 4;

// A warp for each row. Its launch says nothing of the GPU, so it starts only after earlier kernels.
__global__ void CompareKernel(const __grid_constant__ CompareArgs args) {
  const int row = blockIdx.x * kWarps + Warp();
  if (row >= args.ours.rows) return;
  const uint32_t faults = __reduce_or_sync(kAllLanes, FaultsOf(args, row, Lane(), kWarpSize));
  if (Lane() != 0) return;
  atomicAdd(reinterpret_cast<unsigned long long*>(args.counts + LikenessOf(args, row, faults)), 1);
}

}  // namespace

cudaError_t LaunchCompare(const CompareArgs& args, cudaStream_t stream) {
  if (args.ours.rows == 0) return cudaSuccess;
  return Launch(CompareKernel, {CeilDiv(args.ours.rows, kWarps), kWarps}, {.stream = stream}, args);
}

}  // namespace moeroute::kernels
