// A warp selects four rows, in fewer instructions than four warps would. All its lanes score each
// row in turn, and then eight of them pick from each.
#pragma once

#include "kernels/select/row_keys.cuh"
#include "kernels/select/warp_picks.cuh"

namespace moeroute::kernels {

// For specialised tunings, whose groups have four lanes, and so one lane that picks.
// Without kKeepsScores it scores the picks again, and so twice as many warps fit in shared memory.
template <int kPerLane, bool kKeepsScores>
class FourRows {
 public:
  static constexpr int kRows = kWarpSize / kMostNarrowPicks;
  static constexpr int kLanes = kMostNarrowPicks;

  static int SharedBytes(const SelectArgs& args) { return Picks::SharedBytes(args.topk); }

  // For the rows from `first` on. Past the last, it repeats that one and its outputs.
  __device__ __forceinline__ FourRows(const SelectArgs& args, const RowLayout& layout, char* shared,
                                      int first)
      : args_(args), picks_(shared, args.topk), keys_(args, layout), first_(first) {
    keys_.Fetch(first, logits_);
  }

  // Writes the routed slots of the lane's row.
  __device__ __forceinline__ void Write(const RowWriter& out) {
    const int slot = Lane() % kLanes;
    float bias[kPerLane];
    keys_.GetBias(bias);
    bool ranked = false;
    std::optional<bool> kept;
#pragma unroll 1
    for (int i = 0; i < kRows; ++i) {
      const LaneLoad<kPerLane> logits = logits_;
      if (i + 1 < kRows) keys_.Fetch(min(first_ + i + 1, args_.rows - 1), logits_);
      const bool own = Lane() / kLanes == i;
      keys_.template Rank<true>(
          logits, bias, [&](const auto& scores, const auto& keys, std::optional<bool> group_kept) {
            picks_.Store(scores, keys, i * kLanes + Lane() / kRows, Lane() % kRows * kPerLane);
            ranked |= own;
            if (MOEROUTE_MOSTLY(!args_.grouped || !group_kept)) return;
            const bool own_kept = __shfl_sync(kAllLanes, *group_kept, slot * kRows);
            if (own) kept = own_kept;
          });
    }
    // The rows stay together, so one that needs no picks makes some from whatever it finds.
    int32_t best[kLanes];
    picks_.SortStored(best);
    if (args_.grouped) {
      const float score = keys_.GroupScore(Value(best[0]), Value(best[1]));
      bool by_keys = RankGroup(score) < args_.groups_kept;
      const uint32_t masked = __ballot_sync(kAllLanes, !kept && by_keys && score == -INFINITY);
      if (MOEROUTE_RARELY(masked != 0)) {
        const bool enough = CountUnmasked(best) >= args_.topk;
        if ((masked >> (Lane() - slot) & ((1U << kLanes) - 1)) != 0)
          by_keys = true, ranked &= enough;
      }
      kept = kept.value_or(by_keys);
    }
    picks_.Pick(best, kept.value_or(true));
    const auto picked = picks_.Find(min(slot, args_.topk - 1));
    int32_t id = keys_.FirstExpertOf(picked.lane * kRows + picked.index / kPerLane) +
                 picked.index % kPerLane;
    float score[] = {picked.score};
    if constexpr (!kKeepsScores) {
      score[0] = args_.logits[out.row() * args_.logits_stride + min(id, args_.experts - 1)];
      warp::ScoreEach<false>(args_, score);
    }
    const float sum = args_.renormalize ? picks_.SumScores(args_.empty_sum, score[0]) : 0.0F;
    float weight = FinalWeight(args_, score[0], sum);
    if (MOEROUTE_RARELY(!ranked || !out.live())) {
      id = slot;
      weight = out.live() ? UniformWeight(args_) : 0.0F;
    }
    if (slot < args_.topk) out.Routed(slot, id, weight);
  }

 private:
  using Picks = LanePicks<kRows * kPerLane, kLanes, kKeepsScores>;

  // kExcluded gives NaN, and so -inf.
  static __device__ __forceinline__ float Value(int32_t key) {
    return fmaxf(__int_as_float(RowKeys<kPerLane>::Ordered(key)), -INFINITY);
  }

  // How many of the best keys of the row's lanes are above -inf.
  static __device__ __forceinline__ int CountUnmasked(const int32_t (&best)[kLanes]) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) count += Value(best[i]) != -INFINITY;
#pragma unroll
    for (int gap = 1; gap < kLanes; gap *= 2) count += __shfl_xor_sync(kAllLanes, count, gap);
    return count;
  }

  // How many of the row's groups come before this lane's.
  static __device__ __forceinline__ int RankGroup(float score) {
    int rank = 0;
#pragma unroll
    for (int step = 1; step < kLanes; ++step) {
      const float other = __shfl_xor_sync(kAllLanes, score, step);
      rank += (Lane() ^ step) < Lane() ? other >= score : other > score;
    }
    return rank;
  }

  const SelectArgs& args_;
  Picks picks_;
  RowKeys<kPerLane> keys_;
  int first_;
  LaneLoad<kPerLane> logits_;  // Of the next row.
};

}  // namespace moeroute::kernels
