// A warp selects one row under the unusual rules.
#pragma once

#include "kernels/select/general_row.cuh"
#include "kernels/select/weighing.h"

namespace moeroute::kernels {

class UnusualRow : private GeneralRow {
 public:
  using GeneralRow::GeneralRow;
  using GeneralRow::SharedBytes;

  // Writes all the row's slots.
  __device__ __forceinline__ void Write(const RowWriter& out) {
    if (!out.live()) {
      ForSlots([&](int slot) { out.Unscored(slot); });
    } else if (Choose(out)) {
      __syncwarp();
      Weighing(args_, *this, picks_).Write(out, Lane(), kWarpSize);
    } else {
      ForSlots([&](int slot) { out.Routed(slot, slot, UniformWeight(args_)); });
    }
    const int weighed = args_.topk + (out.live() ? args_.shared_logits : 0);
#pragma unroll 1
    for (int slot = weighed + Lane(); slot < args_.columns; slot += kWarpSize) out.Shared(slot);
  }

  // For Weighing.
  __device__ float Logit(int column) const { return LogitOf(column); }
  __device__ __forceinline__ float Score(int expert) const { return ScoreOf(expert); }
  static __device__ float Exp(float x) { return warp::Exp<false>(x); }
  static __device__ float Sigmoid(float x) { return warp::Sigmoid<false>(x); }

 private:
  // Fills picks_. False if the row takes grouped_topk's fallback.
  __device__ __forceinline__ bool Choose(const RowWriter& out) {
    if (out.ranked() && args_.runs == 1) return Rank();
    if (args_.scoring == ScoringFunc::kSoftmax) PrepareSoftmax();
    if (out.ranked()) {
      MakeKeys();
      PickInRuns();
    } else {
      ForSlots([&](int slot) { picks_[slot] = out.ListedExpert(slot); });
    }
    return true;
  }

  __device__ __forceinline__ void PickInRuns() {
    const int size = args_.experts / args_.runs;
#pragma unroll 1
    for (int slot = 0; slot < args_.topk; ++slot) {
      const int first = slot / (args_.topk / args_.runs) * size;
      __syncwarp();
      Candidate offer;
#pragma unroll 1
      for (int expert = first + Lane(); expert < first + size; expert += kWarpSize)
        offer.Consider(keys_[Skewed(expert)], expert);
      const Candidate best = BestInWarp(offer);
      if (offer.id != best.id) continue;
      picks_[slot] = static_cast<int16_t>(best.id);
      keys_[Skewed(best.id)] = kExcluded;
    }
  }
};

}  // namespace moeroute::kernels
