// The weights of a row's picks under the unusual rules. Both back ends share this.
#pragma once

#include "kernels/select/select.h"

namespace moeroute::kernels {

// A Row has Logit(column), Score(expert), Exp(x) and Sigmoid(x). A pick is an expert, or -1.
template <class Row, class Pick>
class Weighing {
 public:
  MOEROUTE_SHARED Weighing(const SelectArgs& args, const Row& row, const Pick* picks)
      : args_(args), row_(row), picks_(picks) {
    for (int32_t slot = 0; args.shared_logits > 0 && slot < slots(); ++slot) {
      if (ColumnOf(slot) >= 0) largest_ = __builtin_fmaxf(largest_, row.Logit(ColumnOf(slot)));
    }
  }

  // Writes every `step`-th slot from `first`: the routed ones, and those of the shared logits.
  MOEROUTE_SHARED void Write(const RowWriter& out, int32_t first, int32_t step) const {
    float sum = args_.empty_sum;
    for (int32_t slot = 0; args_.renormalize && slot < slots(); ++slot) sum += Raw(slot);
    for (int32_t slot = first; slot < slots(); slot += step) {
      const int32_t column = ColumnOf(slot);
      float weight = column < 0 ? 0.0F : FinalWeight(args_, Raw(slot), sum);
      if (column >= 0 && args_.expert_scale.data != nullptr) weight *= args_.expert_scale[column];
      if (slot < args_.topk) {
        out.Routed(slot, column, WithPlainNan(weight));
      } else {
        out.Shared(slot, WithPlainNan(weight));
      }
    }
  }

 private:
  // Below it a sigmoid equals the exponential, to within rounding.
  static constexpr float kExponentialTail = -20;

  MOEROUTE_SHARED int32_t slots() const { return args_.topk + args_.shared_logits; }
  MOEROUTE_SHARED int32_t ColumnOf(int32_t slot) const {
    return slot < args_.topk ? picks_[slot] : args_.experts + slot - args_.topk;
  }

  MOEROUTE_SHARED float Raw(int32_t slot) const {
    const int32_t column = ColumnOf(slot);
    if (column < 0) return 0;
    if (args_.sparse_mixer) return ShareAmongRivals(slot);
    if (args_.shared_logits == 0) return row_.Score(column);
    // Only their proportions count, and those must outlast sigmoids that underflow.
    const float x = row_.Logit(column);
    if (!(x > -__builtin_huge_valf())) return 0;
    return largest_ < kExponentialTail ? row_.Exp(x - largest_) : row_.Sigmoid(x);
  }

  // The pick's softmax share among the experts, not picked before it, that come close to it.
  MOEROUTE_SHARED float ShareAmongRivals(int32_t slot) const {
    const float own = row_.Logit(picks_[slot]);
    if (!IsFinite(own)) return 0;
    const auto for_rivals = [&](auto body) {
      for (int32_t expert = 0; expert < args_.experts; ++expert) {
        const float x = row_.Logit(expert);
        const bool taken = slot > 0 && expert == picks_[0] && expert != picks_[slot];
        const bool far = (own - x) / __builtin_fmaxf(__builtin_fabsf(x), own) > args_.mixer_band;
        if (IsFinite(x) && !taken && !far) body(x);
      }
    };
    float largest = own;  // A replayed pick need not be the best.
    for_rivals([&](float x) { largest = x > largest ? x : largest; });
    float sum = 0;
    for_rivals([&](float x) { sum += row_.Exp(x - largest); });
    return row_.Exp(own - largest) / sum;
  }

  const SelectArgs& args_;
  const Row& row_;
  const Pick* picks_;
  float largest_ = -__builtin_huge_valf();  // Of the slots' logits, with shared ones.
};

}  // namespace moeroute::kernels
