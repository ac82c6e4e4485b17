// The arguments of Histogram, and the scalar steps that both back ends share.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/element.h"
#include "kernels/partition.h"

namespace moeroute::kernels {

struct HistogramArgs {
  MOEROUTE_SHARED int32_t SlotOf(int32_t layer, int32_t route) const {
    return ids.Below(slots, layer * ids_stride + route);
  }

  // Calls `add` with each total that a slot's routes belong to.
  template <class Add>
  MOEROUTE_SHARED void ForTotals(int32_t layer, int32_t slot, Add add) const {
    const int64_t row = layer;
    const int32_t expert =
        expert_of_slot.data != nullptr ? expert_of_slot.Below(experts, row * slots + slot) : slot;
    if (expert < 0) return;
    add(by_expert[row * experts + expert]);
    if (by_rank != nullptr) add(by_rank[row * ranks + runs.PartOf(slot)]);
  }

  int32_t layers = 0;
  int32_t routes = 0;
  int32_t slots = 0;
  int32_t experts = 0;
  int32_t ranks = 0;
  Partition runs;
  Integers ids;
  int64_t ids_stride = 0;
  Integers expert_of_slot;
  uint64_t* by_expert = nullptr;
  uint64_t* by_rank = nullptr;
};

cudaError_t LoadHistogramKernel(const GpuInfo& gpu);
cudaError_t LaunchHistogram(const HistogramArgs& args, const Queue& queue);

}  // namespace moeroute::kernels
