// A warp selects one row of any shape, source and values, with its keys in shared memory.
#pragma once

#include "kernels/select/lane_math.cuh"

namespace moeroute::kernels {

class GeneralRow {
 public:
  static constexpr int SharedBytes(int experts, int topk) {
    return AlignShared(4 * (Skewed(experts) + 1) + 2 * topk);
  }

  __device__ GeneralRow(const SelectArgs& args, const RowWriter& out, char* shared)
      : args_(args),
        out_(out),
        first_logit_(out.row() * args.logits_stride),
        keys_(reinterpret_cast<int32_t*>(shared)),
        picks_(reinterpret_cast<int16_t*>(keys_ + Skewed(args.experts) + 1)) {}

  __device__ void Write() {
    if (args_.source == Source::kHashed) {
      ForSlots([&](int slot) {
        picks_[slot] = out_.masked() ? -1 : HashedExpert(args_, out_.row(), slot);
      });
    } else if (!Rank()) {
      ForSlots([&](int slot) { out_.Routed(slot, slot, UniformWeight(args_)); });
      return;
    }
    __syncwarp();
    auto* raw = reinterpret_cast<float*>(keys_);  // The keys are no longer needed.
    ForSlots([&](int slot) { raw[slot] = picks_[slot] < 0 ? 0.0F : Score(Logit(picks_[slot])); });
    __syncwarp();
    float sum = EmptySum(args_);
    for (int slot = 0; slot < args_.topk; ++slot) sum += raw[slot];
    ForSlots([&](int slot) {
      const int32_t id = picks_[slot];
      out_.Routed(slot, id, id < 0 ? 0.0F : FinalWeight(args_, raw[slot], sum));
    });
  }

 private:
  struct Candidate {
    int32_t key = kExcluded;
    int32_t id = INT32_MAX;
  };

  // One gap every 32 keys, so that neither a row nor a column of them has bank conflicts.
  static constexpr int Skewed(int expert) { return expert + expert / kWarpSize; }

  template <class Body>
  __device__ void ForSlots(Body body) const {
#pragma unroll 1
    for (int slot = Lane(); slot < args_.topk; slot += kWarpSize) body(slot);
  }

  template <class Body>
  __device__ void ForExperts(Body body) const {
#pragma unroll 2
    for (int expert = Lane(); expert < args_.experts; expert += kWarpSize) body(expert);
  }

  __device__ float Logit(int expert) const { return args_.logits[first_logit_ + expert]; }

  __device__ void PrepareSoftmax() {
    float largest = -INFINITY;
    ForExperts([&](int expert) {
      const float x = Logit(expert);
      largest = fmaxf(largest, x == x ? x : INFINITY);
    });
    shift_ = ValueOf(__reduce_max_sync(kAllLanes, KeyOf(largest)));
    if (!IsFinite(shift_)) return;
    uint32_t coarse = 0;
    uint32_t fine = 0;
    ForExperts([&](int expert) {
      lane::AddSoftmaxTerm(lane::Exp<false>(Logit(expert) - shift_), coarse, fine);
    });
    factor_ = lane::SoftmaxFactor(coarse, fine, args_.experts);
  }

  __device__ float Score(float x) const {
    if (args_.scoring == ScoringFunc::kSigmoid) {
      x = lane::ElementScore<ScoringFunc::kSigmoid>(x, args_.grouped);
    } else if (args_.scoring == ScoringFunc::kSoftmax) {
      x = IsFinite(shift_) ? lane::Exp<false>(x - shift_) * factor_ : 0.0F;
    } else if (args_.scoring == ScoringFunc::kSqrtSoftplus) {
      x = lane::ElementScore<ScoringFunc::kSqrtSoftplus>(x, args_.grouped);
    }
    return RoundTo(args_.rounding, x);
  }

  // Excludes what grouped_topk does not let be chosen. False if a kept group scores -inf.
  __device__ bool KeepBestGroups() {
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
    if ((__ballot_sync(kAllLanes, group_key == kKeyOfMinusInfinity) & kept) != 0) return false;
    __syncwarp();
    ForExperts([&](int expert) {
      if ((kept >> (expert / size) & 1) == 0 || !IsFinite(Logit(expert))) {
        keys_[Skewed(expert)] = kExcluded;
      }
    });
    __syncwarp();
    return true;
  }

  // The best of experts first, first + step, and so on.
  __device__ Candidate BestOf(int first, int step) const {
    Candidate best;
#pragma unroll 2
    for (int expert = first; expert < args_.experts; expert += step) {
      const int32_t key = keys_[Skewed(expert)];
      if (key > best.key) best = {key, expert};
    }
    return best;
  }

  static __device__ Candidate BestInWarp(Candidate mine) {
    const int32_t key = __reduce_max_sync(kAllLanes, mine.key);
    return {key, __reduce_min_sync(kAllLanes, mine.key == key ? mine.id : INT32_MAX)};
  }

  // Fills picks_. False if the row takes grouped_topk's fallback.
  __device__ bool Rank() {
    if (args_.scoring == ScoringFunc::kSoftmax) PrepareSoftmax();
    ForExperts([&](int expert) {
      const float x = Logit(expert);
      const float bias = args_.bias.data ? RoundTo(args_.rounding, args_.bias[expert]) : 0.0F;
      keys_[Skewed(expert)] = KeyOf(args_.on_logits ? x : RoundTo(args_.rounding, Score(x) + bias));
    });
    __syncwarp();
    if (args_.grouped && !KeepBestGroups()) return false;

    // Each lane offers the best of its column. The whole warp finds the winner's next offer.
    Candidate offer = BestOf(Lane(), kWarpSize);
    for (int slot = 0; slot < args_.topk; ++slot) {
      const Candidate best = BestInWarp(offer);
      if (best.key == kExcluded) return false;
      const int column = best.id % kWarpSize;
      __syncwarp();
      if (Lane() == column) {
        picks_[slot] = static_cast<int16_t>(best.id);
        keys_[Skewed(best.id)] = kExcluded;
      }
      __syncwarp();
      const Candidate next = BestInWarp(BestOf(column + Lane() * kWarpSize, kWarpSize * kWarpSize));
      if (Lane() == column) offer = next;
    }
    return true;
  }

  const SelectArgs& args_;
  const RowWriter& out_;
  int64_t first_logit_;
  int32_t* keys_;
  int16_t* picks_;
  float shift_ = 0;  // Softmax: the largest logit, and 1 / the sum of the terms.
  float factor_ = 0;
};

// Writes a row's routed slots. Kept out of line: the tuned kernels call it only for unusual rows.
inline __device__ __noinline__ void WriteGeneralRow(const SelectArgs& args, int32_t row, bool live,
                                                    int32_t* id_copy, int shared_offset) {
  const RowWriter out(args, row, live, id_copy);
  if (live && ReadsLogits(args)) {
    __syncwarp();
    GeneralRow(args, out, SharedMemory() + shared_offset).Write();
  } else {
#pragma unroll 1
    for (int slot = Lane(); slot < args.topk; slot += kWarpSize) out.Unscored(slot);
  }
}

}  // namespace moeroute::kernels
