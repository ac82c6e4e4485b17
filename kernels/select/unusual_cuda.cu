#include "kernels/select/unusual_cuda.h"

#include "kernels/select/unusual_row.cuh"

namespace moeroute::kernels {
namespace {

__global__ void __launch_bounds__(kSelectWarpsPerBlock* kWarpSize)
    UnusualKernel(const RowLayout layout, const int warp_bytes, int32_t* const id_copy,
                  const SelectArgs args) {
  const int warp = Warp();
  char* const shared = SharedMemory(warp * warp_bytes);
  const int row = blockIdx.x * kSelectWarpsPerBlock + warp;
  if (row >= args.rows) return;
  AwaitEarlierKernels(/*leaves_room=*/false);
  if (SwitchedOff(args.only_if)) return;
  const RowWriter out(args, row, row < LiveRows(args.live_rows, args.rows), id_copy);
  UnusualRow(args, layout, shared, row, AdjustsLogits(args)).Write(out);
}

}  // namespace

cudaError_t LoadUnusualKernel(const GpuInfo& gpu) { return LoadKernels(gpu, UnusualKernel); }

cudaError_t LaunchUnusual(const SelectArgs& args, int32_t* id_copy, const Queue& queue) {
  if (args.rows == 0) return cudaSuccess;
  const int warp_bytes = UnusualRow::SharedBytes(args);
  const LaunchShape shape = {CeilDiv(args.rows, kSelectWarpsPerBlock), kSelectWarpsPerBlock,
                             kSelectWarpsPerBlock * warp_bytes};
  return Launch(UnusualKernel, shape, queue, ChooseRowLayout(args), warp_bytes, id_copy, args);
}

}  // namespace moeroute::kernels
