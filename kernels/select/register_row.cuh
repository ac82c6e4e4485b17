// A warp selects one row in its registers.
#pragma once

#include "kernels/select/row_keys.cuh"
#include "kernels/select/warp_picks.cuh"

namespace moeroute::kernels {

template <int kPerLane>
class RegisterRow {
 public:
  static int SharedBytes(const SelectArgs& args) {
    return LanePicks<kPerLane>::SharedBytes(args.topk);
  }

  // Starts to load the row.
  __device__ __forceinline__ RegisterRow(const SelectArgs& args, const RowLayout& layout,
                                         char* shared, int row)
      : args_(args), picks_(shared, args.topk), keys_(args, layout) {
    keys_.Fetch(row, logits_);
  }

  // Writes the row's routed slots.
  __device__ __forceinline__ void Write(const RowWriter& out) {
    const bool has_slot = Lane() < args_.topk;
    int32_t id = Lane();
    float weight = 0;
    float sum = 0;
    if (MOEROUTE_MOSTLY(out.live())) {
      if (MOEROUTE_MOSTLY(Rank())) {
        const auto picked = picks_.Find(min(Lane(), args_.topk - 1));
        id = keys_.FirstExpertOf(picked.lane) + picked.index;
        if (args_.renormalize) sum = picks_.SumScores(args_.empty_sum, picked.score);
        weight = FinalWeight(args_, picked.score, sum);
      } else {
        weight = UniformWeight(args_);
      }
    }
    if (has_slot) out.Routed(Lane(), id, weight);
    if (MOEROUTE_MOSTLY(args_.topk <= kWarpSize)) return;
    // So many slots come only without groups, and so without their fallback.
#pragma unroll 1
    for (int slot = Lane() + kWarpSize; slot < args_.topk; slot += kWarpSize) {
      if (out.live()) {
        const auto picked = picks_.Find(slot);
        id = keys_.FirstExpertOf(picked.lane) + picked.index;
        weight = FinalWeight(args_, picked.score, sum);
      }
      out.Routed(slot, id, weight);
    }
  }

 private:
  // Makes the picks. False if the row takes grouped_topk's fallback.
  __device__ __forceinline__ bool Rank() const {
    float bias[kPerLane];
    keys_.GetBias(bias);
    return keys_.Rank(logits_, bias, [&](const auto& scores, auto& keys, std::optional<bool> kept) {
      picks_.Store(scores, keys, Lane(), 0);
      SortDescending(keys);
      picks_.Pick(keys, *kept);
    });
  }

  const SelectArgs& args_;
  LanePicks<kPerLane> picks_;
  RowKeys<kPerLane> keys_;
  LaneLoad<kPerLane> logits_;
};

}  // namespace moeroute::kernels
