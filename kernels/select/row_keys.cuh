// A warp turns a row's logits into scores and keys in its registers, as RowLayout deals them out.
#pragma once

#include <optional>

#include "kernels/select/tuning.h"
#include "kernels/select/warp_load.cuh"
#include "kernels/select/warp_math.cuh"

namespace moeroute::kernels {

template <int kPerLane>
class RowKeys {
 public:
  using Values = float[kPerLane];
  using Keys = int32_t[kPerLane];

  // Starts to load the bias.
  __device__ __forceinline__ RowKeys(const SelectArgs& args, const RowLayout& layout)
      : args_(args),
        layout_(layout),
        group_(Lane() >> layout.log2_lanes_per_group),
        first_(FirstExpertOf(Lane())),
        count_(group_ < args.groups ? (group_ + 1) * layout.group_size - first_ : 0) {
    if (args.bias.data != nullptr)
      bias_.Fetch(args.bias, 0, first_, args.experts, layout.bias_aligned);
  }

  __device__ __forceinline__ void Fetch(int row, LaneLoad<kPerLane>& logits) const {
    logits.Fetch(args_.logits, row * args_.logits_stride, first_, args_.experts,
                 layout_.logits_aligned);
  }

  __device__ __forceinline__ int FirstExpertOf(int lane) const {
    const int group = lane >> layout_.log2_lanes_per_group;
    return group * layout_.group_size + (lane - (group << layout_.log2_lanes_per_group)) * kPerLane;
  }

  __device__ __forceinline__ float GroupScore(float best, float second) const {
    float sum = best + second;
    if (MOEROUTE_RARELY(args_.rounding != DType::kFloat32)) sum = RoundTo(args_.rounding, sum);
    return args_.top2_sum ? fmaxf(sum, -INFINITY) : best;
  }

  // From a float's bits to its key, and back.
  static __device__ __forceinline__ int32_t Ordered(int32_t bits) {
    return bits ^ (bits >> 31 & INT32_MAX);
  }

  // For Rank(), of any row.
  __device__ __forceinline__ void GetBias(Values& bias) const {
    bias_.Widen(args_.bias.dtype, bias);
    warp::RoundAll(args_, bias);
    AsBias(bias);
  }

  // Calls `take(scores, keys, kept)`, where `kept` is whether the lane's group is. Or returns
  // false, if the row takes grouped_topk's fallback. With kLeavesGroups, `kept` is empty wherever
  // the keys are enough to rank the groups, and that is left to the caller.
  template <bool kLeavesGroups = false, class Take>
  __device__ __forceinline__ bool Rank(const LaneLoad<kPerLane>& logits, const Values& given_bias,
                                       Take take) const {
    Values scores;
    logits.Widen(args_.logits.dtype, scores);
    // A key is share * score + bias. Ranking by logit allows no bias, so the logit takes its place.
    const float share = args_.on_logits ? 0.0F : 1.0F;
    Values bias;
    ForEach([&](int i) { bias[i] = args_.on_logits ? scores[i] : given_bias[i]; });
    if (args_.on_logits) AsBias(bias);
    const bool tame = warp::AllTame(scores);
    uint32_t not_finite = 0;
    if (MOEROUTE_MOSTLY(tame)) {
      Score<true>(scores);
    } else {
      ForEach([&](int i) { not_finite |= IsFinite(scores[i]) ? 0 : 1U << i; });
      Score<false>(scores);
      if (args_.masks_non_finite) {
        if (args_.renormalize && __all_sync(kAllLanes, __popc(not_finite) == kPerLane))
          return false;
        ForEach([&](int i) {
          if ((not_finite >> i & 1) != 0) scores[i] = 0, bias[i] = -INFINITY;
        });
      }
    }
    Values ranked;
    // A computed score is never -0, and so neither is its key.
    if (MOEROUTE_MOSTLY(tame && args_.rounding == DType::kFloat32 &&
                        args_.scoring != ScoringFunc::kNone)) {
      ForEach([&](int i) { ranked[i] = warp::Fma(share, scores[i], bias[i]); });
    } else {
      warp::RoundAll(args_, scores);
      ForEach([&](int i) { ranked[i] = warp::Fma(share, scores[i], bias[i]); });
      warp::RoundAll(args_, ranked);
      ForEach([&](int i) { ranked[i] = fmaxf(ranked[i], -INFINITY) + 0.0F; });
    }

    bool kept = true;
    const bool leaves_groups = kLeavesGroups && tame;
    if (args_.grouped && !leaves_groups) {
      const float group_score = ScoreGroup(ranked);
      kept = RankGroup(group_score) < args_.groups_kept;
      if (MOEROUTE_RARELY(__any_sync(kAllLanes, kept && group_score == -INFINITY))) {
        int unmasked = 0;
        ForEach([&](int i) { unmasked += ranked[i] != -INFINITY; });
        if (__any_sync(kAllLanes, not_finite != 0) ||
            __reduce_add_sync(kAllLanes, unmasked) < args_.topk) {
          return false;
        }
        kept = true;
      }
    }
    Keys keys;
    ForEach([&](int i) { keys[i] = Ordered(__float_as_int(ranked[i])); });
    if (MOEROUTE_RARELY(args_.grouped && (!tame || layout_.ragged))) {
      const uint32_t candidates =
          ~not_finite & __funnelshift_lc(kAllLanes, 0, Clamp(count_, 0, kPerLane));
      ForEach([&](int i) { keys[i] = (candidates >> i & 1) != 0 ? keys[i] : kExcluded; });
      if (!tame && __reduce_add_sync(kAllLanes, kept ? __popc(candidates) : 0) < args_.topk)
        return false;
    }
    take(scores, keys, leaves_groups ? std::nullopt : std::optional(kept));
    return true;
  }

 private:
  template <class Body>
  static __device__ __forceinline__ void ForEach(Body body) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) body(i);
  }

  // Without NaN here, no key of a tame row is NaN. Elements that stand for no expert get -inf;
  // without groups they come last, and so lose every tie.
  __device__ __forceinline__ void AsBias(Values& values) const {
    ForEach([&](int i) { values[i] = i < count_ ? fmaxf(values[i], -INFINITY) : -INFINITY; });
  }

  template <bool kTame>
  __device__ __forceinline__ void Score(Values& values) const {
    if (args_.scoring != ScoringFunc::kSoftmax) return warp::ScoreEach<kTame>(args_, values);
    float largest = -INFINITY;  // Spare elements repeat real ones.
    ForEach([&](int i) {
      largest = fmaxf(largest, kTame || values[i] == values[i] ? values[i] : INFINITY);
    });
    largest = warp::WarpMax(largest);
    ForEach([&](int i) { values[i] = warp::Exp<kTame>(values[i] - largest); });
    ForEach([&](int i) { values[i] = i < count_ ? values[i] : 0.0F; });
    uint32_t coarse = 0;
    uint32_t fine = 0;
    ForEach([&](int i) { warp::AddSoftmaxTerm(values[i], coarse, fine); });
    const float factor = warp::SoftmaxFactor(coarse, fine, kPerLane * kWarpSize);
    ForEach([&](int i) { values[i] = kTame || IsFinite(largest) ? values[i] * factor : 0.0F; });
  }

  // The score of this lane's group; -inf for a lane in none.
  __device__ __forceinline__ float ScoreGroup(const Values& ranked) const {
    float best = fmaxf(ranked[0], ranked[1]);
    float second = fminf(ranked[0], ranked[1]);
    const auto merge = [&](float other_best, float other_second) {
      second = fmaxf(fminf(best, other_best), fmaxf(second, other_second));
      best = fmaxf(best, other_best);
    };
#pragma unroll
    for (int i = 2; i < kPerLane; i += 2)
      merge(fmaxf(ranked[i], ranked[i + 1]), fminf(ranked[i], ranked[i + 1]));
#pragma unroll
    for (int step = 0; step < 5; ++step) {
      if (step == layout_.log2_lanes_per_group) break;
      merge(__shfl_xor_sync(kAllLanes, best, 1 << step),
            __shfl_xor_sync(kAllLanes, second, 1 << step));
    }
    return GroupScore(best, second);
  }

  // How many groups come before this lane's. Its lanes share out the rivals, two each a turn.
  __device__ __forceinline__ int RankGroup(float score) const {
    const int shift = layout_.log2_lanes_per_group;
    const int lanes = 1 << shift;
    const uint32_t my_lanes = (kAllLanes >> (kWarpSize - lanes)) << (group_ << shift);
    const auto beaten_by = [&](int rival) {
      const float other = __shfl_sync(kAllLanes, score, rival << shift);
      const bool beaten =
          (rival < args_.groups) & (rival < group_ ? other >= score : other > score);
      return __popc(__ballot_sync(kAllLanes, beaten) & my_lanes);
    };
    int rank = 0;
    int first = 0;
#pragma unroll 1
    do {
      const int rival = first + (Lane() & (lanes - 1));
      rank += beaten_by(rival) + beaten_by(rival + lanes);
    } while ((first += 2 * lanes) < kWarpSize >> shift);
    return rank;
  }

  const SelectArgs& args_;
  const RowLayout& layout_;
  int group_;
  int first_;
  int count_;  // Experts from first_ to the end of the group; may be negative or above kPerLane.
  LaneLoad<kPerLane> bias_ = {};
};

}  // namespace moeroute::kernels
