// A warp's part in any kernel that selects.
#pragma once

#include <utility>

#include "kernels/select/general_row.cuh"
#include "kernels/select/register_row.cuh"

namespace moeroute::kernels {

template <int kPerLane>
class WarpSelector {
 public:
  static int SharedBytes(const SelectArgs& args) {
    if (!ReadsLogits(args)) return 0;
    return std::max(AlignShared(sizeof(typename RegisterRow<kPerLane>::Storage)),
                    GeneralRow::SharedBytes(args.experts, args.topk));
  }

  // Does not touch global memory.
  __device__ WarpSelector(const SelectArgs& args, const RowLayout& layout, int shared_offset)
      : args_(args),
        shared_offset_(shared_offset),
        registers_(args, layout, SharedMemory() + shared_offset) {}

  // Writes rows first, first + step and so on, below `end`. `id_copy` is null or holds the ids
  // from row `copy_start` on.
  __device__ void WriteRows(int first, int step, int end, int32_t* id_copy, int copy_start) {
    registers_.LoadBias();
    const int32_t live_rows = LiveRows(args_.live_rows, args_.rows);
#pragma unroll 1
    for (int row = first; row < end; row += step) {
      int32_t* copy = id_copy ? id_copy + (row - copy_start) * args_.columns : nullptr;
      const RowWriter out(args_, row, row < live_rows, copy);
      if (!out.live() || !registers_.Write(out)) {
        WriteGeneralRow(args_, row, out.live(), copy, shared_offset_);
      }
#pragma unroll 1
      for (int slot = args_.topk + Lane(); slot < args_.columns; slot += kWarpSize) out.Shared(slot);
    }
  }

 private:
  const SelectArgs& args_;
  int shared_offset_;
  RegisterRow<kPerLane> registers_;
};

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
