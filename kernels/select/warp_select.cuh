// A warp's part in any kernel that selects.
#pragma once

#include <utility>

#include "kernels/select/general_row.cuh"
#include "kernels/select/register_row.cuh"

namespace moeroute::kernels {

inline bool IsForLane(const SelectArgs& args) {
  return args.only_if != nullptr || args.row_states != nullptr;
}

// What chooses the tuning of a kernel that has a form for lanes.
inline SelectArgs AsIfLocal(SelectArgs args) {
  args.only_if = nullptr;
  args.row_states = nullptr;
  return args;
}

// The code for one row of kSelectTunings.
template <int kIndex>
struct Tuned {
  static constexpr SelectTuning kTuning = kSelectTunings[kIndex];
  using Row = std::conditional_t<kTuning.per_lane == 0, GeneralRow, RegisterRow<kTuning.per_lane>>;

  // Overwrites arguments with the values that they have already, so that the compiler knows them.
  // A lane's step keeps its switch and its rows' states. They would add 0.1 us to a local call's
  // specialised kernel, and an unspecialised one would add 1.3 us to the step.
  template <bool kForLane = false>
  static __device__ __forceinline__ void Assume(SelectArgs& args, RowLayout& layout) {
    constexpr SelectTuning kCopy = kTuning;
    // One by one, since nvcc takes a copy of the whole parameter for the parameter itself.
    const int32_t* const only_if = args.only_if;
    const volatile RowState* const row_states = args.row_states;
    ForAssumptions(kCopy, args, layout, [](auto& field, auto value) { field = value; });
    if constexpr (kForLane) {
      args.only_if = only_if;
      args.row_states = row_states;
    }
    if constexpr (kCopy.specialised()) __builtin_assume(args.topk <= kWarpSize);
  }

  // Each kLanes lanes write a row that `selector` was made for. `id_copy` is as RowWriter's.
  // Only a kernel that is given the `layout` can serve a merged lane, some of whose rows are
  // replayed.
  template <int kLanes = kWarpSize, class Selector>
  static __device__ __forceinline__ void Write(const SelectArgs& args, Selector& selector, int row,
                                               int32_t* id_copy,
                                               const RowLayout* layout = nullptr) {
    const RowWriter out(args, row, row < LiveRows(args.live_rows, args.rows), id_copy);
    if (MOEROUTE_RARELY(layout != nullptr && args.row_states != nullptr && out.live() &&
                        out.replayed())) {
      GeneralRow(args, *layout, nullptr, row).WriteReplayed(out);
    } else {
      selector.Write(out);
    }
    if (MOEROUTE_RARELY(args.topk < args.columns)) {
#pragma unroll 1
      for (int slot = args.topk + Lane() % kLanes; slot < args.columns; slot += kLanes)
        out.Shared(slot);
    }
  }
};

// Returns body(Tuned<index>()).
template <int kIndex = 0, class Body>
auto WithTuning(int index, Body body) {
  if constexpr (kIndex + 1 < kSelectTunings.size()) {
    if (index != kIndex) return WithTuning<kIndex + 1>(index, body);
  }
  return body(Tuned<kIndex>());
}

// Loads kernel_for(tuned) for every tuning.
template <class KernelFor>
cudaError_t LoadEveryTuning(const GpuInfo& gpu, KernelFor kernel_for) {
  cudaError_t error = cudaSuccess;
  for (int index = 0; error == cudaSuccess && index < std::ssize(kSelectTunings); ++index) {
    error = LoadKernels(gpu, WithTuning(index, kernel_for));
  }
  return error;
}

}  // namespace moeroute::kernels
