// Whether another router's answer for a token is ours. Both back ends share this.
#pragma once

#include <cmath>

#include "kernels/select/select.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {

enum Likeness : int32_t { kEqual, kTied, kDifferent, kRounded, kLikenesses };

struct CompareArgs {
  SelectArgs ours;  // It has run, on their logits.
  Floats weights;
  Integers ids;
  float rounding = 0;         // How far off, in proportion, their weights and keys may be.
  int64_t* counts = nullptr;  // By Likeness.
  // Optional: the logits of our own gate, and the ids that follow from those.
  const float* own_logits = nullptr;
  Integers own_ids;
};

// What can be wrong with a slot. A row has the faults of all its slots.
inline constexpr uint32_t kOtherExpert = 1;
inline constexpr uint32_t kOtherWeight = 2;
inline constexpr uint32_t kOtherWithOwnGate = 4;
inline constexpr uint32_t kOtherLogit = 8;

// Where a row has that id, or -1.
MOEROUTE_SHARED int32_t SlotOf(const Integers& ids, int32_t first, int32_t topk, int64_t id) {
  int32_t found = -1;
  for (int32_t slot = 0; slot < topk; ++slot) found = ids[first + slot] == id ? slot : found;
  return found;
}

// The order of a row's slots does not matter.
MOEROUTE_SHARED uint32_t FaultsOfSlot(const CompareArgs& args, int32_t row, int32_t slot) {
  const SelectArgs& ours = args.ours;
  const int32_t first = row * ours.topk;
  const int64_t id = args.ids[first + slot];
  const int32_t our_slot = SlotOf(ours.ids, first, ours.topk, id);
  if ((SlotOf(args.ids, first, ours.topk, ours.ids[first + slot]) | our_slot) < 0)
    return kOtherExpert;
  const float weight = ours.weights[first + our_slot];
  const bool close =
      fabsf(args.weights[first + slot] - weight) <= 1e-6F + args.rounding * fabsf(weight);
  return close || id < 0 ? 0 : kOtherWeight;
}

// Of every `step`-th slot and logit from `first`. Their logits may be off by twice bfloat16's
// rounding of the largest.
MOEROUTE_SHARED uint32_t FaultsOf(const CompareArgs& args, int32_t row, int32_t first,
                                  int32_t step) {
  const SelectArgs& ours = args.ours;
  uint32_t faults = 0;
  for (int32_t slot = first; slot < ours.topk; slot += step)
    faults |= FaultsOfSlot(args, row, slot);
  if (args.own_logits == nullptr) return faults;
  for (int32_t slot = first; slot < ours.topk; slot += step) {
    if (SlotOf(args.ids, row * ours.topk, ours.topk, args.own_ids[row * ours.topk + slot]) < 0)
      faults |= kOtherWithOwnGate;
  }
  const float* const own = args.own_logits + int64_t{row} * ours.experts;
  float largest = 0;
  for (int32_t e = 0; e < ours.experts; ++e) largest = fmaxf(largest, fabsf(own[e]));
  for (int32_t e = first; e < ours.experts; e += step) {
    if (fabsf(ours.logits[row * ours.logits_stride + e] - own[e]) > 0x1p-7F * largest)
      faults |= kOtherLogit;
  }
  return faults;
}

// A row's keys, with those of their experts raised by the rounding error.
class RaisedKeys {
 public:
  MOEROUTE_SHARED RaisedKeys(const CompareArgs& args, int32_t row)
      : args_(args), ours_(args.ours), row_(row) {
    if (ours_.scoring != ScoringFunc::kSoftmax) return;
    for (int32_t e = 0; e < ours_.experts; ++e) largest_ = fmaxf(largest_, Logit(e));
    for (int32_t e = 0; e < ours_.experts; ++e) sum_ += expf(Logit(e) - largest_);
  }

  // Whether our rules would then choose their experts.
  MOEROUTE_SHARED bool ChooseTheirs() const {
    const int32_t size = ours_.experts / ours_.groups;
    float scores[kMaxGroups];  // NOLINT(modernize-avoid-c-arrays): a kernel's.
    for (int32_t group = 0; group < ours_.groups; ++group)
      scores[group] = GroupScore(group * size, size);
    int32_t chosen = 0;
    float worst_chosen = HUGE_VALF;
    float best_other = -HUGE_VALF;
    for (int32_t group = 0; group < ours_.groups; ++group) {
      int32_t rank = 0;
      for (int32_t other = 0; other < ours_.groups; ++other)
        rank += other < group ? scores[other] >= scores[group] : scores[other] > scores[group];
      for (int32_t e = group * size; rank < ours_.groups_kept && e < (group + 1) * size; ++e) {
        if (IsTheirs(e)) {
          ++chosen;
          worst_chosen = fminf(worst_chosen, Key(e));
        } else {
          best_other = fmaxf(best_other, Key(e));
        }
      }
    }
    return chosen == ours_.topk && worst_chosen >= best_other;
  }

 private:
  MOEROUTE_SHARED float Logit(int32_t e) const {
    return ours_.logits[row_ * ours_.logits_stride + e];
  }
  MOEROUTE_SHARED bool IsTheirs(int32_t e) const {
    return SlotOf(args_.ids, row_ * ours_.topk, ours_.topk, e) >= 0;
  }

  MOEROUTE_SHARED float Score(float x) const {
    switch (ours_.on_logits ? ScoringFunc::kNone : ours_.scoring) {
      case ScoringFunc::kSigmoid: return 1 / (1 + expf(-x));
      case ScoringFunc::kSoftmax: return expf(x - largest_) / sum_;
      case ScoringFunc::kSqrtSoftplus: return sqrtf(x > 20 ? x : log1pf(expf(x)));
      default: return x;
    }
  }

  MOEROUTE_SHARED float Key(int32_t e) const {
    const float key = Score(Logit(e)) + (ours_.bias.data != nullptr ? ours_.bias[e] : 0.0F);
    return IsTheirs(e) ? key + args_.rounding * fabsf(key) : key;
  }

  MOEROUTE_SHARED float GroupScore(int32_t first, int32_t size) const {
    float best = -HUGE_VALF;
    float second = -HUGE_VALF;
    for (int32_t e = first; e < first + size; ++e) {
      const float key = Key(e);
      second = fmaxf(second, fminf(best, key));
      best = fmaxf(best, key);
    }
    return ours_.top2_sum ? best + second : best;
  }

  const CompareArgs& args_;
  const SelectArgs& ours_;
  int32_t row_;
  float largest_ = -HUGE_VALF;
  float sum_ = 0;
};

// Quick for a row with our experts, and slow for the rare one without.
MOEROUTE_SHARED Likeness LikenessOf(const CompareArgs& args, int32_t row, uint32_t faults) {
  if (MOEROUTE_MOSTLY(faults == 0)) return kEqual;
  if ((faults & kOtherLogit) != 0) return kDifferent;
  if (faults == kOtherWithOwnGate) return kRounded;
  if ((faults & kOtherExpert) == 0 || args.ours.mode != SelectMode::kRanked ||
      !RaisedKeys(args, row).ChooseTheirs()) {
    return kDifferent;
  }
  return args.own_logits == nullptr || (faults & kOtherWithOwnGate) != 0 ? kTied : kEqual;
}

}  // namespace moeroute::kernels
