// A warp selects one row of any shape, source and values, with its keys in shared memory.
#pragma once

#include "kernels/select/tuning.h"
#include "kernels/select/warp_load.cuh"
#include "kernels/select/warp_math.cuh"

namespace moeroute::kernels {

class GeneralRow {
 public:
  static int SharedBytes(const SelectArgs& args) {
    return ReadsLogits(args) ? AlignShared(4 * KeySlots(args) + 2 * args.topk) : 0;
  }

  __device__ GeneralRow(const SelectArgs& args, const RowLayout& layout, char* shared, int row,
                        bool adjusts = false)
      : args_(args),
        layout_(layout),
        first_logit_(row * args.logits_stride),
        keys_(reinterpret_cast<int32_t*>(shared)),
        picks_(reinterpret_cast<int16_t*>(keys_ + KeySlots(args))),
        adjusts_(adjusts) {}

  // Writes the row's routed slots.
  __device__ __forceinline__ void Write(const RowWriter& out) {
    if (!out.live() || !ReadsLogits(args_)) return ForSlots([&](int slot) { out.Unscored(slot); });

    if (args_.mode == SelectMode::kHashed) {
      ForSlots([&](int slot) { picks_[slot] = out.ListedExpert(slot); });
    } else if (!Rank()) {
      ForSlots([&](int slot) { out.Routed(slot, slot, UniformWeight(args_)); });
      return;
    }
    __syncwarp();
    auto* raw = reinterpret_cast<float*>(keys_);  // The keys are no longer needed.
    ForSlots([&](int slot) { raw[slot] = ScoreOf(picks_[slot]); });
    __syncwarp();
    float sum = args_.empty_sum;
    for (int slot = 0; slot < args_.topk; ++slot) sum += raw[slot];
    ForSlots([&](int slot) {
      const int32_t id = picks_[slot];
      out.Routed(slot, id, id < 0 ? 0.0F : FinalWeight(args_, raw[slot], sum));
    });
  }

  // The same for a live row that is replayed, with Weighing's bits. It needs no shared memory.
  __device__ __forceinline__ void WriteReplayed(const RowWriter& out) {
    if (args_.scoring == ScoringFunc::kSoftmax) PrepareSoftmax();
    float sum = args_.empty_sum;
#pragma unroll 1
    for (int slot = 0; slot < args_.topk; ++slot) sum += ScoreOf(out.ListedExpert(slot));
    ForSlots([&](int slot) {
      const int32_t id = out.ListedExpert(slot);
      out.Routed(slot, id, id < 0 ? 0.0F : WithPlainNan(FinalWeight(args_, ScoreOf(id), sum)));
    });
  }

 protected:
  static constexpr int kRun = 8;  // Consecutive experts that a lane scores at a time.

  __device__ __forceinline__ float LogitOf(int column) const {
    const float logit = args_.logits[first_logit_ + column];
    return adjusts_ ? AdjustedLogit(args_, logit) : logit;
  }

  struct Candidate {
    // In ascending order of id.
    __device__ void Consider(int32_t other_key, int32_t other_id) {
      if (other_key > key) *this = {other_key, other_id};
    }

    int32_t key = kExcluded;
    int32_t id = INT32_MAX;
  };

  // One gap every 32 keys, so that neither a row nor a column of them has bank conflicts.
  static constexpr int Skewed(int expert) { return expert + expert / kWarpSize; }

  static constexpr int KeySlots(const SelectArgs& args) {
    return args.mode == SelectMode::kHashed ? args.topk : Skewed(args.experts) + 1;
  }

  template <class Body>
  __device__ void ForSlots(Body body) const {
#pragma unroll 1
    for (int slot = Lane(); slot < args_.topk; slot += kWarpSize) body(slot);
  }

  // The whole warp calls body(first, logits) for each lane's runs. Those past the end repeat
  // others.
  template <class Body>
  __device__ __forceinline__ void ForRuns(Body body) const {
    LaneLoad<kRun> load;
    load.Fetch(args_.logits, first_logit_, Lane() * kRun, args_.experts, layout_.logits_aligned);
#pragma unroll 1
    for (int start = 0; start < args_.experts; start += kRun * kWarpSize) {
      const int first = start + Lane() * kRun;
      float logits[kRun];
      load.Widen(args_.logits.dtype, logits);
      if (adjusts_) {
#pragma unroll
        for (float& logit : logits) logit = AdjustedLogit(args_, logit);
      }
      load.Fetch(args_.logits, first_logit_, first + kRun * kWarpSize, args_.experts,
                 layout_.logits_aligned);
      body(first, logits);
    }
  }

  __device__ __forceinline__ void PrepareSoftmax() {
    float largest = -INFINITY;
    ForRuns([&](int /*first*/, const float (&logits)[kRun]) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        largest = fmaxf(largest, logits[i] == logits[i] ? logits[i] : INFINITY);
    });
    shift_ = warp::WarpMax(largest);
    uint32_t coarse = 0;
    uint32_t fine = 0;
    ForRuns([&](int first, const float (&logits)[kRun]) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i < args_.experts)
          warp::AddSoftmaxTerm(warp::Exp<false>(logits[i] - shift_), coarse, fine);
      }
    });
    factor_ = warp::SoftmaxFactor(coarse, fine, args_.experts);
  }

  template <bool kTame, int kSize>
  __device__ __forceinline__ void Score(float (&values)[kSize]) const {
    warp::ScoreEach<kTame>(args_, values);
    if (args_.scoring == ScoringFunc::kSoftmax) {
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        values[i] = IsFinite(shift_) ? warp::Exp<false>(values[i] - shift_) * factor_ : 0.0F;
    }
    warp::RoundAll(args_, values);
  }

  // 0 for -1.
  __device__ __forceinline__ float ScoreOf(int32_t expert) const {
    float score[1] = {expert < 0 ? 0.0F : LogitOf(expert)};
    Score<false>(score);
    return expert < 0 ? 0.0F : score[0];
  }

  __device__ __forceinline__ void MakeKeys() {
    ForRuns([&](int first, const float (&logits)[kRun]) {
      LaneLoad<kRun> load;
      if (args_.bias.data != nullptr)
        load.Fetch(args_.bias, 0, first, args_.experts, layout_.bias_aligned);
      float ranked[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) ranked[i] = logits[i];
      if (!args_.on_logits) warp::AllTame(logits) ? Score<true>(ranked) : Score<false>(ranked);
      if (args_.bias.data != nullptr) {
        float bias[kRun];
        load.Widen(args_.bias.dtype, bias);
        warp::RoundAll(args_, bias);
#pragma unroll
        for (int i = 0; i < kRun; ++i) ranked[i] += bias[i];
        warp::RoundAll(args_, ranked);
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i < args_.experts) keys_[Skewed(first) + i] = KeyOf(ranked[i]);
      }
    });
  }

  // Whether every logit is finite, and enough keys are above -inf.
  __device__ __forceinline__ bool IsOnlyMasked() const {
    bool finite = true;
    int unmasked = 0;
#pragma unroll 1
    for (int expert = Lane(); expert < args_.experts; expert += kWarpSize) {
      finite &= IsFinite(LogitOf(expert));
      unmasked += keys_[Skewed(expert)] != kKeyOfMinusInfinity;
    }
    return __all_sync(kAllLanes, finite) && __reduce_add_sync(kAllLanes, unmasked) >= args_.topk;
  }

  // Excludes what grouped_topk does not let be chosen. False if the row takes its fallback.
  __device__ __forceinline__ bool KeepBestGroups() {
    const int size = args_.experts / args_.groups;
    int32_t group_key = kExcluded;  // Lane g holds group g's.
    for (int group = 0; group < args_.groups; ++group) {
      int32_t best = kExcluded;
      int32_t second = kExcluded;
#pragma unroll 1
      for (int i = Lane(); i < size; i += kWarpSize) {
        const int32_t key = keys_[Skewed(group * size + i)];
        second = max(second, min(best, key));
        best = max(best, key);
      }
      const int32_t top = __reduce_max_sync(kAllLanes, best);
      const bool holds_top = Lane() == __ffs(__ballot_sync(kAllLanes, best == top)) - 1;
      second = __reduce_max_sync(kAllLanes, holds_top ? second : best);
      if (Lane() == group) group_key = GroupKey(args_, top, second);
    }
    int rank = 0;
    for (int other = 0; other < args_.groups; ++other) {
      const int32_t key = __shfl_sync(kAllLanes, group_key, other);
      rank += key > group_key || (key == group_key && other < Lane());
    }
    const uint32_t kept = __ballot_sync(kAllLanes, rank < args_.groups_kept);
    if ((__ballot_sync(kAllLanes, group_key == kKeyOfMinusInfinity) & kept) != 0)
      return IsOnlyMasked();
    __syncwarp();
    ForRuns([&](int first, const float (&logits)[kRun]) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i >= args_.experts) continue;
        if ((kept >> ((first + i) / size) & 1) == 0 || !IsFinite(logits[i]))
          keys_[Skewed(first) + i] = kExcluded;
      }
    });
    __syncwarp();
    return true;
  }

  static __device__ Candidate BestInWarp(Candidate mine) {
    const int32_t key = __reduce_max_sync(kAllLanes, mine.key);
    return {key, __reduce_min_sync(kAllLanes, mine.key == key ? mine.id : INT32_MAX)};
  }

  // Fills picks_. False if the row takes grouped_topk's fallback.
  __device__ __forceinline__ bool Rank() {
    if (args_.scoring == ScoringFunc::kSoftmax) PrepareSoftmax();
    MakeKeys();
    __syncwarp();
    if (args_.grouped && !KeepBestGroups()) return false;

    // Each lane offers the best of its column. The whole warp finds the winner's next offer.
    Candidate offer;
#pragma unroll 8
    for (int expert = Lane(); expert < args_.experts; expert += kWarpSize)
      offer.Consider(keys_[Skewed(expert)], expert);
    __syncwarp();
#pragma unroll 1
    for (int slot = 0; slot < args_.topk; ++slot) {
      const Candidate best = BestInWarp(offer);
      if (best.key == kExcluded) return false;
      const int column = best.id % kWarpSize;
      Candidate next;
#pragma unroll 1
      for (int start = 0; start < args_.experts; start += kWarpSize * kWarpSize) {
        const int expert = start + Lane() * kWarpSize + column;
        const int32_t key = expert < args_.experts ? keys_[Skewed(expert)] : kExcluded;
        next.Consider(expert == best.id ? kExcluded : key, expert);
      }
      next = BestInWarp(next);
      if (Lane() == column) offer = next;
      // Only this lane will read that key again.
      if (Lane() == best.id / kWarpSize % kWarpSize) {
        picks_[slot] = static_cast<int16_t>(best.id);
        keys_[Skewed(best.id)] = kExcluded;
      }
    }
    return true;
  }

  const SelectArgs& args_;
  const RowLayout& layout_;
  int64_t first_logit_;
  int32_t* keys_;
  int16_t* picks_;
  bool adjusts_;     // Known to be false in every kernel but that of the unusual rules.
  float shift_ = 0;  // Softmax: the largest logit, and 1 / the sum of the terms.
  float factor_ = 0;
};

}  // namespace moeroute::kernels
