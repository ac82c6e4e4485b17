#include "kernels/select/select_cuda.h"

#include <algorithm>

#include "kernels/select/four_rows.cuh"
#include "kernels/select/warp_select.cuh"

namespace moeroute::kernels {
namespace {

struct SelectLaunch {
  int32_t warp_bytes;

  bool leaves_room;
  int32_t* id_copy;
};

template <class T, int kRowsAWarp>
using Selector =
    std::conditional_t<kRowsAWarp == 1, typename T::Row,
                       FourRows<T::kTuning.per_lane, T::kTuning.scoring == ScoringFunc::kSoftmax>>;

template <class T>
constexpr int kMostRowsAWarp = T::kTuning.specialised() && T::kTuning.per_lane <= 8 ? 4 : 1;

template <class T, int kRowsAWarp, bool kForLane = false>
__global__ void __launch_bounds__(kSelectWarpsPerBlock* kWarpSize,
                                  T::kTuning.warps_per_multiprocessor(kRowsAWarp) /
                                      kSelectWarpsPerBlock)
    SelectKernel(RowLayout layout, const SelectLaunch launch, SelectArgs args) {
  constexpr int kLanes = kWarpSize / kRowsAWarp;
  T::template Assume<kForLane>(args, layout);
  if constexpr (kRowsAWarp > 1) __builtin_assume(args.topk <= kMostNarrowPicks);
  const int warp = Warp();
  char* const shared = SharedMemory(warp * launch.warp_bytes);
  const int first = (blockIdx.x * kSelectWarpsPerBlock + warp) * kRowsAWarp;
  if (first >= args.rows) return;
  AwaitEarlierKernels(launch.leaves_room);
  if (SwitchedOff(args.only_if)) return;
  Selector<T, kRowsAWarp> selector(args, layout, shared, first);
  const int row = kRowsAWarp == 1 ? first : min(first + Lane() / kLanes, args.rows - 1);
  T::template Write<kLanes>(args, selector, row, launch.id_copy, &layout);
}

template <class T, int kRowsAWarp, bool kForLane = false>
cudaError_t LaunchAs(const RowLayout& layout, const SelectArgs& args, int32_t* id_copy,
                     const Queue& queue) {
  const int all_warps = CeilDiv(args.rows, kRowsAWarp);
  const int warps = std::min(all_warps, kSelectWarpsPerBlock);
  const int resident = queue.gpu.multiprocessors * T::kTuning.warps_per_multiprocessor(kRowsAWarp);
  const SelectLaunch launch = {Selector<T, kRowsAWarp>::SharedBytes(args),
                               2 * all_warps <= resident, id_copy};
  return Launch(SelectKernel<T, kRowsAWarp, kForLane>,
                {CeilDiv(all_warps, kSelectWarpsPerBlock), warps, warps * launch.warp_bytes}, queue,
                layout, launch, args);
}

}  // namespace

cudaError_t LoadSelectKernels(const GpuInfo& gpu) {
  cudaError_t error = LoadEveryTuning(gpu, []<class T>(T) { return SelectKernel<T, 1>; });
  if (error != cudaSuccess) return error;
  error =
      LoadEveryTuning(gpu, []<class T>(T) { return SelectKernel<T, 1, T::kTuning.specialised()>; });
  if (error != cudaSuccess) return error;
  return LoadEveryTuning(gpu, []<class T>(T) { return SelectKernel<T, kMostRowsAWarp<T>>; });
}

cudaError_t LaunchSelect(const SelectArgs& args, int32_t* id_copy, const Queue& queue) {
  if (args.rows == 0) return cudaSuccess;
  const RowLayout layout = ChooseRowLayout(AsIfLocal(args));
  const bool narrow = args.rows >= kLeastNarrowRows && args.topk <= kMostNarrowPicks;
  return WithTuning(layout.tuning, [&]<class T>(T) {
    if (IsForLane(args))
      return LaunchAs<T, 1, T::kTuning.specialised()>(layout, args, id_copy, queue);
    return narrow ? LaunchAs<T, kMostRowsAWarp<T>>(layout, args, id_copy, queue)
                  : LaunchAs<T, 1>(layout, args, id_copy, queue);
  });
}

}  // namespace moeroute::kernels
