#include "kernels/select/select_cuda.h"

#include <algorithm>

#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {
namespace {

struct SelectLaunch {
  int32_t warp_bytes;

  bool leaves_room;
  int32_t* id_copy;
};

template <class T>
__global__ void __launch_bounds__(kSelectWarpsPerBlock* kWarpSize,
                                  T::kTuning.warps_per_multiprocessor() / kSelectWarpsPerBlock)
    SelectKernel(RowLayout layout, const SelectLaunch launch, SelectArgs args) {
  T::Assume(args, layout);
  const int warp = Warp();
  char* const shared = SharedMemory(warp * launch.warp_bytes);
  const int row = blockIdx.x * kSelectWarpsPerBlock + warp;
  if (row >= args.rows) return;
  AwaitEarlierKernels(launch.leaves_room);
  if (SwitchedOff(args.only_if)) return;
  typename T::Row selector(args, layout, shared, row);
  T::Write(args, selector, row, launch.id_copy);
}

}  // namespace

cudaError_t LoadSelectKernels(const GpuInfo& gpu) {
  return LoadEveryTuning(gpu, []<class T>(T) { return SelectKernel<T>; });
}

cudaError_t LaunchSelect(const SelectArgs& args, int32_t* id_copy, const Queue& queue) {
  if (args.rows == 0) return cudaSuccess;
  const RowLayout layout = ChooseRowLayout(args);
  const int resident =
      queue.gpu.multiprocessors * kSelectTunings[layout.tuning].warps_per_multiprocessor();
  const int blocks = CeilDiv(args.rows, kSelectWarpsPerBlock);
  const int warps = std::min(args.rows, kSelectWarpsPerBlock);
  return WithTuning(layout.tuning, [&]<class T>(T) {
    const SelectLaunch launch = {T::Row::SharedBytes(args), 2 * args.rows <= resident, id_copy};
    return Launch(SelectKernel<T>, {blocks, warps, warps * launch.warp_bytes}, queue, layout,
                  launch, args);
  });
}

}  // namespace moeroute::kernels
