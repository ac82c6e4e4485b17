#include "kernels/select/select_cuda.h"

#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {
namespace {

template <int kPerLane>
__global__ void __launch_bounds__(kSelectWarpsPerBlock* kWarpSize, kPerLane <= 8 ? 8 : 4)
    SelectKernel(const RowLayout layout, const int warp_bytes, int32_t* const id_copy,
                 const __grid_constant__ SelectArgs args) {
  const int warps = blockDim.x / kWarpSize;
  const int warp = Warp();
  Row<kPerLane> selector(args, layout, SharedMemory(warp * warp_bytes));
  AwaitEarlierKernels();
  WriteRows(args, selector, blockIdx.x * warps + warp, gridDim.x * warps, args.rows, id_copy);
}

}  // namespace

cudaError_t LoadSelectKernels(const GpuInfo& gpu) {
  return LoadEveryTuning(gpu, [](auto per_lane) { return SelectKernel<per_lane()>; });
}

cudaError_t LaunchSelect(const SelectArgs& args, int32_t* id_copy, const Queue& queue) {
  if (args.rows == 0) return cudaSuccess;
  const RowLayout layout = ChooseRowLayout(args);
  const int resident =
      queue.gpu.multiprocessors * kSelectTunings[layout.tuning].warps_per_multiprocessor;
  const int all_warps = CeilDiv(args.rows, CeilDiv(args.rows, resident));
  const int warps = std::min(all_warps, kSelectWarpsPerBlock);
  return WithPerLane(layout.tuning, [&](auto per_lane) {
    const int warp_bytes = Row<per_lane()>::SharedBytes(args);
    return Launch(SelectKernel<per_lane()>, {CeilDiv(all_warps, warps), warps, warps * warp_bytes},
                  queue, layout, warp_bytes, id_copy, args);
  });
}

}  // namespace moeroute::kernels
