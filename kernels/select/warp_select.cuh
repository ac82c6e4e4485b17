// A warp's part in any kernel that selects.
#pragma once

#include <utility>

#include "kernels/select/general_row.cuh"
#include "kernels/select/register_row.cuh"

namespace moeroute::kernels {

template <int kPerLane>
using Row = std::conditional_t<kPerLane == 0, GeneralRow, RegisterRow<kPerLane>>;

// Writes rows first, first + step and so on, below `end`. `id_copy` is as RowWriter's.
template <class AnyRow>
__device__ __forceinline__ void WriteRows(const SelectArgs& args, AnyRow& selector, int first,
                                          int step, int end, int32_t* id_copy) {
  if (first >= end) return;
  selector.Fetch(first);
  const int32_t live_rows = LiveRows(args.live_rows, args.rows);
  selector.LoadBias();
#pragma unroll 1
  for (int row = first;; selector.Fetch(row)) {
    const RowWriter out(args, row, row < live_rows, id_copy);
    selector.Write(out);
    if (MOEROUTE_RARELY(args.topk < args.columns)) {
#pragma unroll 1
      for (int slot = args.topk + Lane(); slot < args.columns; slot += kWarpSize) out.Shared(slot);
    }
    if ((row += step) >= end) return;
  }
}

// Returns body(std::integral_constant<int, per_lane>) for row `tuning` of kSelectTunings.
template <int kRow = 0, class Body>
auto WithPerLane(int tuning, Body body) {
  if constexpr (kRow + 1 < kSelectTunings.size()) {
    if (tuning != kRow) return WithPerLane<kRow + 1>(tuning, body);
  }
  return body(std::integral_constant<int, kSelectTunings[kRow].per_lane>());
}

// Loads kernel_for(per_lane) for every tuning.
template <class KernelFor>
cudaError_t LoadEveryTuning(const GpuInfo& gpu, KernelFor kernel_for) {
  cudaError_t error = cudaSuccess;
  for (int row = 0; error == cudaSuccess && row < std::ssize(kSelectTunings); ++row) {
    error = LoadKernels(gpu, WithPerLane(row, kernel_for));
  }
  return error;
}

}  // namespace moeroute::kernels
