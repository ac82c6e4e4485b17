#include "kernels/select/select_cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/size_limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/select/select_cpu.cc"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace moeroute::kernels::HWY_NAMESPACE {
namespace {

#include "kernels/select/vector_math-inl.h"
// Needs the operations above.
#include "kernels/select/scoring-inl.h"
// Needs the same.
#include "kernels/select/top_keys-inl.h"

// Scores, ranks and writes rows, one at a time. Arrays are padded to whole vectors.
class RowSelector {
 public:
  explicit RowSelector(const SelectArgs& args)
      : args_(args), experts_(args.experts), padded_(CeilDiv(experts_, kLanes) * kLanes) {
    if (args.bias.data == nullptr) {
      std::fill_n(bias_, padded_, 0.0F);
    } else {
      Widen(args.bias, 0, bias_);
      RoundAll(bias_);
    }
  }

  void Write(const RowWriter& out) {
    Widen(args_.logits, out.row() * args_.logits_stride, logits_);
    Score();
    const int topk = args_.topk;
    if (args_.source == Source::kHashed) {
      for (int slot = 0; slot < topk; ++slot) {
        picks_[slot] = out.masked() ? -1 : HashedExpert(args_, out.row(), slot);
      }
    } else if (!Rank()) {
      for (int slot = 0; slot < topk; ++slot) out.Routed(slot, slot, UniformWeight(args_));
      return;
    }
    float sum = EmptySum(args_);
    for (int slot = 0; slot < topk; ++slot) sum += picks_[slot] < 0 ? 0.0F : scores_[picks_[slot]];
    for (int slot = 0; slot < topk; ++slot) {
      const int32_t id = picks_[slot];
      out.Routed(slot, id, id < 0 ? 0.0F : FinalWeight(args_, scores_[id], sum));
    }
  }

 private:
  template <class Narrow>
  void WidenFrom(const Narrow* from, float* to) const {
    const hn::Rebind<Narrow, FloatTag> narrow;
    int e = 0;
    for (; e + kLanes <= experts_; e += kLanes) {
      hn::Store(hn::PromoteTo(kFloats, hn::LoadU(narrow, from + e)), kFloats, to + e);
    }
    if (e == experts_) return;
    std::array<Narrow, kLanes> tail = {};
    std::copy(from + e, from + experts_, tail.begin());
    hn::Store(hn::PromoteTo(kFloats, hn::LoadU(narrow, tail.data())), kFloats, to + e);
  }

  // Copies one row as float32. The padding is -inf, which adds nothing to a softmax.
  void Widen(const Floats& from, int64_t offset, float* to) const {
    if (from.dtype == DType::kFloat32) {
      std::copy_n(static_cast<const float*>(from.data) + offset, experts_, to);
    } else if (from.dtype == DType::kBfloat16) {
      WidenFrom(static_cast<const hwy::bfloat16_t*>(from.data) + offset, to);
    } else {
#if HWY_TARGET <= HWY_AVX2
      WidenFrom(static_cast<const hwy::float16_t*>(from.data) + offset, to);
#else  // Highway's emulation of this conversion does not keep infinities and NaN.
      for (int e = 0; e < experts_; ++e) to[e] = from[offset + e];
#endif
    }
    std::fill(to + experts_, to + padded_, -HUGE_VALF);
  }

  void RoundAll(float* values) const {
    if (args_.rounding == DType::kFloat32) return;
    for (int e = 0; e < experts_; ++e) values[e] = RoundTo(args_.rounding, values[e]);
  }

  template <ScoringFunc kScoring>
  void ScoreEach() {
    const bool grouped = args_.grouped;
    for (int e = 0; e < padded_; e += kLanes) {
      hn::Store(ElementScore<kScoring>(hn::Load(kFloats, logits_ + e), grouped), kFloats,
                scores_ + e);
    }
  }

  void Softmax() {
    Float largest = Splat(-HUGE_VALF);
    for (int e = 0; e < padded_; e += kLanes) {
      const Float x = hn::Load(kFloats, logits_ + e);
      largest = Max(largest, IfThenElse(Eq(x, x), x, Splat(HUGE_VALF)));
    }
    const float shift = hn::ReduceMax(kFloats, largest);
    if (!IsFinite(shift)) {
      std::fill_n(scores_, padded_, 0.0F);
      return;
    }
    Int coarse = hn::Zero(kInts);
    Int fine = hn::Zero(kInts);
    for (int e = 0; e < padded_; e += kLanes) {
      const Float term = Exp<false>(Sub(hn::Load(kFloats, logits_ + e), Splat(shift)));
      AddSoftmaxTerm(term, coarse, fine);
      hn::Store(term, kFloats, scores_ + e);
    }
    const Float factor = Splat(1.0F / SoftmaxSum(WrappedSum(coarse), WrappedSum(fine), padded_));
    for (int e = 0; e < padded_; e += kLanes) {
      hn::Store(Mul(hn::Load(kFloats, scores_ + e), factor), kFloats, scores_ + e);
    }
  }

  void Score() {
    switch (args_.scoring) {
      case ScoringFunc::kNone: std::copy_n(logits_, padded_, scores_); break;
      case ScoringFunc::kSigmoid: ScoreEach<ScoringFunc::kSigmoid>(); break;
      case ScoringFunc::kSoftmax: Softmax(); break;
      case ScoringFunc::kSqrtSoftplus: ScoreEach<ScoringFunc::kSqrtSoftplus>(); break;
    }
    RoundAll(scores_);
  }

  // Fills keys_, and returns whether every logit is finite.
  bool MakeKeys() {
    const float* ranked = args_.on_logits ? logits_ : scores_;
    auto finite = hn::FirstN(kFloats, kLanes);
    for (int e = 0; e < padded_; e += kLanes) {
      const Float key = Add(hn::Load(kFloats, ranked + e), hn::Load(kFloats, bias_ + e));
      hn::Store(KeysOf(key), kInts, keys_ + e);
      finite = hn::And(finite, hn::IsFinite(hn::Load(kFloats, logits_ + e)));
    }
    if (args_.rounding != DType::kFloat32) {
      for (int e = 0; e < experts_; ++e)
        keys_[e] = KeyOf(RoundTo(args_.rounding, ValueOf(keys_[e])));
    }
    std::fill(keys_ + experts_, keys_ + padded_, kExcluded);
    return hn::AllTrue(kFloats, finite);
  }

  // Excludes the experts of dropped groups. False if a kept group scores -inf.
  bool KeepBestGroups() {
    const int groups = args_.groups;
    const int size = experts_ / groups;
    alignas(64) std::array<int32_t, kMaxGroups> group_keys;
    alignas(64) std::array<int32_t, kMaxGroups> ranks;
    group_keys.fill(kExcluded);
    for (ptrdiff_t g = 0; g < groups; ++g) {
      const auto [best, second] = BestTwo(keys_ + g * size, size);
      group_keys[g] = GroupKey(args_, best, second);
    }
    RankByCounting(group_keys.data(), groups, ranks.data());
    for (ptrdiff_t g = 0; g < groups; ++g) {
      const bool kept = ranks[g] < args_.groups_kept;
      if (kept & (group_keys[g] == kKeyOfMinusInfinity)) return false;
      CapKeys(keys_ + g * size, size, kept ? INT32_MAX : kExcluded);
    }
    return true;
  }

  // Fills picks_. False if the row takes grouped_topk's fallback.
  bool Rank() {
    const bool all_finite = MakeKeys();
    if (args_.grouped) {
      if (!KeepBestGroups()) return false;
      for (int e = 0; !all_finite && e < experts_; ++e) {
        if (!IsFinite(logits_[e])) keys_[e] = kExcluded;
      }
    }
    return PickTopKeys(keys_, padded_, args_.topk, picks_);
  }

  static constexpr int kRoom = kMaxExperts + 16;  // A vector may start at any expert.

  const SelectArgs& args_;
  const int experts_;
  const int padded_;
  alignas(64) float bias_[kRoom];
  alignas(64) float logits_[kRoom];
  alignas(64) float scores_[kRoom];
  alignas(64) int32_t keys_[kRoom];
  alignas(64) int32_t picks_[kRoom];
};

}  // namespace

void SelectRows(const SelectArgs& shared_args, int32_t* id_copy) {
  const SelectArgs args = shared_args;  // A local copy cannot alias the outputs.
  RowSelector selector(args);
  const int32_t live_rows = LiveRows(args.live_rows, args.rows);
  for (int32_t row = 0; row < args.rows; ++row) {
    const RowWriter out(args, row, row < live_rows, id_copy);
    if (out.live() && ReadsLogits(args)) {
      selector.Write(out);
    } else {
      for (int slot = 0; slot < args.topk; ++slot) out.Unscored(slot);
    }
    for (int slot = args.topk; slot < args.columns; ++slot) out.Shared(slot);
  }
}

}  // namespace moeroute::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include <xmmintrin.h>

namespace moeroute::kernels {

HWY_EXPORT(SelectRows);

void SelectOnCpu(const SelectArgs& args, int32_t* id_copy) {
  // The caller may be flushing subnormals or rounding another way, which would change the bits.
  const unsigned callers_mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
  HWY_DYNAMIC_DISPATCH(SelectRows)(args, id_copy);
  _mm_setcsr(callers_mode);
}

}  // namespace moeroute::kernels
#endif
