#include "kernels/cuda/launch.cuh"
#include "kernels/histogram/bins.h"

namespace moeroute::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRoutesOfABlock = 8 * kThreads;

// A block counts its routes in shared memory, so that a busy expert costs one atomic addition.
__global__ void __launch_bounds__(kThreads)
    HistogramKernel(const __grid_constant__ HistogramArgs args) {
  auto* const counts = reinterpret_cast<uint32_t*>(SharedMemory());
  const int layer = blockIdx.y, first = blockIdx.x * kRoutesOfABlock;
  for (int slot = threadIdx.x; slot < args.slots; slot += kThreads) counts[slot] = 0;
  __syncthreads();
  AwaitEarlierKernels();
  const int end = min(args.routes, first + kRoutesOfABlock);
  for (int route = first + threadIdx.x; route < end; route += kThreads) {
    if (const int32_t slot = args.SlotOf(layer, route); slot >= 0) atomicAdd(counts + slot, 1);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < args.slots; slot += kThreads) {
    const unsigned long long count = counts[slot];
    if (count == 0) continue;
    args.ForTotals(layer, slot, [count](uint64_t& total) {
      atomicAdd(reinterpret_cast<unsigned long long*>(&total), count);
    });
  }
}

}  // namespace

cudaError_t LoadHistogramKernel(const GpuInfo& gpu) { return LoadKernels(gpu, HistogramKernel); }

cudaError_t LaunchHistogram(const HistogramArgs& args, const Queue& queue) {
  const LaunchShape shape = {.blocks = CeilDiv(args.routes, kRoutesOfABlock),
                             .warps = kWarps,
                             .shared_bytes = 4 * args.slots,
                             .copies = args.layers};
  return Launch(HistogramKernel, shape, queue, args);
}

}  // namespace moeroute::kernels
