// A warp ranks one row in its registers. Each lane sorts its own keys; then a pick is one
// reduction over the lanes' best.
#pragma once

#include "kernels/select/lane_load.cuh"
#include "kernels/select/lane_math.cuh"
#include "kernels/select/sorting_network.cuh"
#include "kernels/select/tuning.h"

namespace moeroute::kernels {

template <int kPerLane>
class RegisterRow {
 public:
  static_assert(kPerLane % 4 == 0, "lanes load and store four elements at a time");

  struct Pick {
    int32_t key;
    int32_t lane;
  };
  struct Storage {
    float4 scores[kPerLane / 4][kWarpSize];  // In expert order.
    int4 keys[kPerLane / 4][kWarpSize];
    int32_t queue[kPerLane + 1][kWarpSize];  // Sorted keys after the first two, then kExcluded.
    alignas(8) Pick picks[kWarpSize];
    alignas(16) float raw_weights[kWarpSize];
  };

  __device__ RegisterRow(const SelectArgs& args, const RowLayout& layout, char* shared)
      : args_(args),
        layout_(layout),
        storage_(*reinterpret_cast<Storage*>(shared)),
        group_(Lane() >> layout.log2_lanes_per_group),
        first_(FirstExpertOf(Lane())),
        count_(group_ < args.groups ? (group_ + 1) * layout.group_size - first_ : 0) {}

  __device__ void LoadBias() {
    LoadLane(args_.bias, first_, args_.bias.data ? count_ : 0, layout_.bias_aligned, bias_);
    RoundAll(bias_);
  }

  // Writes a live row's routed slots. Leaves to the general path, by returning false, a row with a
  // logit that is not tame or one that takes grouped_topk's fallback.
  __device__ bool Write(const RowWriter& out) {
    float values[kPerLane];
    LoadLane(args_.logits, out.row() * args_.logits_stride + first_, count_,
             layout_.logits_aligned, values);
    bool tame = true;
#pragma unroll
    for (const float x : values) tame &= fabsf(x) < lane::kTameLimit;
    if (!__all_sync(kAllLanes, tame)) return false;

    int32_t keys[kPerLane];
    ScoreAndKey(values, keys);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; i += 4) {
      storage_.scores[i / 4][Lane()] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      storage_.keys[i / 4][Lane()] = {keys[i], keys[i + 1], keys[i + 2], keys[i + 3]};
    }
    SortDescending(keys);
    if (args_.grouped && !KeepBestGroups(keys[0], keys[1])) return false;
    PickKeys(keys);
    WritePicks(out);
    return true;
  }

 private:
  __device__ int FirstExpertOf(int lane) const {
    const int group = lane >> layout_.log2_lanes_per_group;
    return group * layout_.group_size + (lane - (group << layout_.log2_lanes_per_group)) * kPerLane;
  }

  __device__ void RoundAll(float (&values)[kPerLane]) const {
    if (args_.rounding == DType::kFloat32) return;
#pragma unroll
    for (float& x : values) x = RoundTo(args_.rounding, x);
  }

  // Sets the elements that stand for no expert.
  template <class T>
  __device__ void FillSpare(T (&values)[kPerLane], T filler) const {
    if (!layout_.ragged) return;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = i < count_ ? values[i] : filler;
  }

  __device__ void Softmax(float (&values)[kPerLane]) const {
    FillSpare(values, -lane::kTameLimit);
    float largest = values[0];
#pragma unroll
    for (const float x : values) largest = fmaxf(largest, x);
    largest = ValueOf(__reduce_max_sync(kAllLanes, KeyOf(largest)));
#pragma unroll
    for (float& x : values) x = lane::Exp<true>(x - largest);
    FillSpare(values, 0.0F);
    uint32_t coarse = 0;
    uint32_t fine = 0;
#pragma unroll
    for (const float term : values) lane::AddSoftmaxTerm(term, coarse, fine);
    const float factor = lane::SoftmaxFactor(coarse, fine, kPerLane * kWarpSize);
#pragma unroll
    for (float& x : values) x *= factor;
  }

  // Turns logits into scores, in place, and makes their keys.
  __device__ void ScoreAndKey(float (&values)[kPerLane], int32_t (&keys)[kPerLane]) const {
    float ranked[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) ranked[i] = values[i];
    if (args_.scoring == ScoringFunc::kSigmoid) {
#pragma unroll
      for (float& x : values) x = lane::Sigmoid<true>(x);
    } else if (args_.scoring == ScoringFunc::kSoftmax) {
      Softmax(values);
    } else if (args_.scoring == ScoringFunc::kSqrtSoftplus) {
#pragma unroll
      for (float& x : values) x = lane::SqrtSoftplus<true>(x);
    }
    RoundAll(values);
    if (!args_.on_logits) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) ranked[i] = values[i] + bias_[i];
    }
    RoundAll(ranked);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = KeyOf(ranked[i]);
    FillSpare(keys, kExcluded);
  }

  // Given the lane's two best keys, withdraws the first if its group is dropped; a lane whose best
  // key is kExcluded never wins. False if a kept group scores -inf.
  __device__ bool KeepBestGroups(int32_t& lane_best, int32_t second) const {
    const int lanes = 1 << layout_.log2_lanes_per_group;
    int32_t best = lane_best;
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const int32_t other_best = __shfl_xor_sync(kAllLanes, best, distance);
      const int32_t other_second = __shfl_xor_sync(kAllLanes, second, distance);
      second = max(min(best, other_best), max(second, other_second));
      best = max(best, other_best);
    }
    const int32_t key = group_ < args_.groups ? GroupKey(args_, best, second) : kExcluded;

    // The lanes of a group share out the rivals to compare it with.
    const uint32_t my_lanes = (kAllLanes >> (kWarpSize - lanes)) << (group_ * lanes);
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < args_.groups; first += lanes) {
      const int rival = first + (Lane() & (lanes - 1));
      const int32_t rival_key = __shfl_sync(kAllLanes, key, rival * lanes);
      const bool beaten = rival < args_.groups && rival_key + (rival < group_) > key;
      rank += __popc(__ballot_sync(kAllLanes, beaten) & my_lanes);
    }
    const bool kept = rank < args_.groups_kept;
    if (!kept) lane_best = kExcluded;
    return !__any_sync(kAllLanes, kept && key == kKeyOfMinusInfinity);
  }

  // Records which lane holds each of the best keys. Of equal keys the lowest lane's goes first.
  __device__ void PickKeys(const int32_t (&sorted)[kPerLane]) const {
#pragma unroll
    for (int i = 2; i <= kPerLane; ++i) {
      storage_.queue[i - 2][Lane()] = i < kPerLane ? sorted[i] : kExcluded;
    }
    int32_t offer = sorted[0];
    int32_t next = sorted[1];
    const int32_t* queued = &storage_.queue[0][Lane()];
    const auto pick = [&](int slot) {
      const bool best = offer == __reduce_max_sync(kAllLanes, offer);
      if (((__ballot_sync(kAllLanes, best) & LowerLanes()) == 0) & best) {
        storage_.picks[slot] = {offer, Lane()};
        offer = next;
        next = *queued;
        queued += kWarpSize;
      }
    };
    // Two a turn. For an odd topk the last is not used.
#pragma unroll 1
    for (int slot = 0; slot < args_.topk; slot += 2) {
      pick(slot);
      pick(slot + 1);
    }
    __syncwarp();
  }

  // Lane j finds the expert behind pick j, and writes slot j.
  __device__ void WritePicks(const RowWriter& out) const {
    const bool has_slot = Lane() < args_.topk;
    const int slot = has_slot ? Lane() : 0;
    const Pick pick = storage_.picks[slot];
    const Pick previous = storage_.picks[max(slot - 1, 0)];
    uint32_t matches = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; i += 4) {
      const int4 four = storage_.keys[i / 4][pick.lane];
      if (four.x == pick.key) matches |= 1U << i;
      if (four.y == pick.key) matches |= 2U << i;
      if (four.z == pick.key) matches |= 4U << i;
      if (four.w == pick.key) matches |= 8U << i;
    }
    // A lane's equal keys are picked one after another: skip those that earlier slots took.
    const uint32_t repeats = __ballot_sync(
        kAllLanes, slot > 0 && pick.key == previous.key && pick.lane == previous.lane);
    if (repeats != 0) {
#pragma unroll 1
      for (int earlier = slot; (repeats >> earlier & 1) != 0; --earlier) matches &= matches - 1;
    }
    const int index = __ffs(matches) - 1;
    const float raw = reinterpret_cast<const float*>(&storage_.scores[index >> 2][pick.lane])[index & 3];

    float sum = EmptySum(args_);
    if (args_.renormalize) {
      storage_.raw_weights[Lane()] = has_slot ? raw : 0.0F;
      __syncwarp();
#pragma unroll 1
      for (int first = 0; first < args_.topk; first += 8) {
        const auto* fours = reinterpret_cast<const float4*>(storage_.raw_weights + first);
        const float4 a = fours[0];
        const float4 b = fours[1];
        sum = sum + a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
      }
    }
    if (has_slot) out.Routed(slot, FirstExpertOf(pick.lane) + index, FinalWeight(args_, raw, sum));
  }

  const SelectArgs& args_;
  const RowLayout& layout_;
  Storage& storage_;
  int group_;
  int first_;
  int count_;  // Experts from first_ to the end of the group; may be negative or above kPerLane.
  float bias_[kPerLane];
};

// The general kernel keeps nothing in registers.
template <>
class RegisterRow<0> {
 public:
  struct Storage {};
  __device__ RegisterRow(const SelectArgs&, const RowLayout&, char*) {}
  __device__ void LoadBias() {}
  __device__ bool Write(const RowWriter&) { return false; }
};

}  // namespace moeroute::kernels
