#include "kernels/select/select_cpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kernels/select/weighing.h"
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
      : args_(args),
        experts_(args.experts),
        padded_(Padded(experts_)),
        group_size_(experts_ / args.groups),
        unusual_(IsUnusual(args)) {
    if (args.bias.data == nullptr) {
      std::fill_n(bias_, padded_, 0.0F);
    } else {
      Widen(args.bias, 0, bias_);
      RoundAll(bias_);
    }
  }

  void Write(const RowWriter& out, int32_t logits_row) {
    first_logit_ = logits_row * args_.logits_stride;
    float largest = Widen(args_.logits, first_logit_, logits_);
    if (MOEROUTE_RARELY(AdjustsLogits(args_))) {
      for (int e = 0; e < experts_; ++e) logits_[e] = AdjustedLogit(args_, logits_[e]);
      largest = Widen({logits_}, 0, logits_);
    }
    largest < kTameLimit ? ScoreAll<true>() : ScoreAll<false>();
    const int topk = args_.topk;
    if (!out.ranked()) {
      for (int slot = 0; slot < topk; ++slot) picks_[slot] = out.ListedExpert(slot);
    } else if (!Rank(IsFinite(largest))) {
      for (int slot = 0; slot < topk; ++slot) out.Routed(slot, slot, UniformWeight(args_));
      return;
    }
    if (unusual_ || out.replayed()) return Weighing(args_, *this, picks_).Write(out, 0, 1);
    float sum = args_.empty_sum;
    for (int slot = 0; slot < topk; ++slot) sum += picks_[slot] < 0 ? 0.0F : scores_[picks_[slot]];
    for (int slot = 0; slot < topk; ++slot) {
      const int32_t id = picks_[slot];
      out.Routed(slot, id, id < 0 ? 0.0F : FinalWeight(args_, scores_[id], sum));
    }
  }

  // For Weighing.
  float Logit(int column) const {
    return AdjustedLogit(args_, args_.logits[first_logit_ + column]);
  }
  float Score(int expert) const { return scores_[expert]; }
  static float Exp(float x) { return hn::GetLane(HWY_NAMESPACE::Exp<false>(Splat(x))); }
  static float Sigmoid(float x) { return hn::GetLane(HWY_NAMESPACE::Sigmoid<false>(Splat(x))); }

 private:
  template <class Element>
  float WidenFrom(const void* data, int64_t offset, float* to) const {
    const Element* from = static_cast<const Element*>(data) + offset;
    Int largest = hn::Zero(kInts);
    const auto widen = [&](const Element* source, float* target) {
      const Float x = LoadAsFloats(source);
      hn::Store(x, kFloats, target);
      largest = Max(largest, Bits(Abs(x)));
    };
    const int whole = experts_ & -kLanes;
    for (int e = 0; e < whole; e += kLanes) widen(from + e, to + e);
    if (whole < experts_) {
      std::array<Element, kLanes> tail;
      for (int i = 0; i < kLanes; ++i) tail[i] = from[std::min(whole + i, experts_ - 1)];
      widen(tail.data(), to + whole);
    }
    return BitsAs<float>(hn::ReduceMax(kInts, largest));
  }

  // Copies one row as float32, padded with its last value. Returns the largest magnitude, or NaN.
  float Widen(const Floats& from, int64_t offset, float* to) const {
    if (from.dtype == DType::kFloat32) return WidenFrom<float>(from.data, offset, to);
    if (from.dtype == DType::kBfloat16) return WidenFrom<hwy::bfloat16_t>(from.data, offset, to);
    return WidenFrom<hwy::float16_t>(from.data, offset, to);
  }

  void RoundAll(float* values) const {
    if (args_.rounding == DType::kFloat32) return;
    for (int e = 0; e < experts_; ++e) values[e] = RoundTo(args_.rounding, values[e]);
  }

  template <class Function>
  void ScoreEach(Function score) {
    const int padded = padded_;
    for (int e = 0; e < padded; e += kLanes)
      hn::Store(score(hn::Load(kFloats, logits_ + e)), kFloats, scores_ + e);
  }

  template <bool kTame>
  void Softmax() {
    Float largest = Splat(-HUGE_VALF);
    for (int e = 0; e < padded_; e += kLanes) {
      const Float x = hn::Load(kFloats, logits_ + e);
      largest = Max(largest, kTame ? x : IfThenElse(Eq(x, x), x, Splat(HUGE_VALF)));
    }
    const float shift = hn::ReduceMax(kFloats, largest);
    if (!IsFinite(shift)) {
      std::fill_n(scores_, padded_, 0.0F);
      return;
    }
    ScoreEach([shift](Float x) { return HWY_NAMESPACE::Exp<kTame>(Sub(x, Splat(shift))); });
    std::fill(scores_ + experts_, scores_ + padded_, 0.0F);
    Int coarse = hn::Zero(kInts);
    Int fine = hn::Zero(kInts);
    for (int e = 0; e < padded_; e += kLanes)
      AddSoftmaxTerm(hn::Load(kFloats, scores_ + e), coarse, fine);
    const Float factor = Splat(1.0F / SoftmaxSum(WrappedSum(coarse), WrappedSum(fine), padded_));
    for (int e = 0; e < padded_; e += kLanes) {
      hn::Store(Mul(hn::Load(kFloats, scores_ + e), factor), kFloats, scores_ + e);
    }
  }

  template <bool kTame>
  void ScoreAll() {
    using enum ScoringFunc;
    const bool grouped = args_.grouped;
    switch (args_.scoring) {
      case kNone: ScoreEach([](Float x) { return x; }); break;
      case kSigmoid:
        ScoreEach([grouped](Float x) { return ElementScore<kSigmoid, kTame>(x, grouped); });
        break;
      case kSoftmax: Softmax<kTame>(); break;
      case kSqrtSoftplus:
        ScoreEach([grouped](Float x) { return ElementScore<kSqrtSoftplus, kTame>(x, grouped); });
        break;
    }
    RoundAll(scores_);
  }

  void RoundKeys(int32_t* keys, int count) const {
    if (args_.rounding == DType::kFloat32) return;
    for (int i = 0; i < count; ++i) keys[i] = KeyOf(RoundTo(args_.rounding, ValueOf(keys[i])));
  }

  void MakeKeys() {
    const float* ranked = args_.on_logits ? logits_ : scores_;
    const int padded = padded_;
    for (int e = 0; e < padded; e += kLanes) {
      hn::Store(KeysOf(Add(hn::Load(kFloats, ranked + e), hn::Load(kFloats, bias_ + e))), kInts,
                keys_ + e);
    }
    RoundKeys(keys_, experts_);
  }

  // A bit for each group that is kept; 0 if one of them scores -inf.
  uint32_t BestGroups() const {
    const int groups = args_.groups;
    alignas(64) std::array<int32_t, size_t{kMaxGroups + 1} * kLanes> best;
    alignas(64) std::array<int32_t, size_t{kMaxGroups + 1} * kLanes> second;
    BestTwoOfEach(keys_, groups, group_size_, best.data(), second.data());
    for (int g = 0; args_.top2_sum && g < groups; g += kLanes) {
      hn::Store(
          KeysOf(Add(ValuesOf(hn::Load(kInts, &best[g])), ValuesOf(hn::Load(kInts, &second[g])))),
          kInts, &best[g]);
    }
    RoundKeys(best.data(), groups);
    uint32_t kept = 0;
    for (int g = 0; g < groups; g += kLanes) {
      const auto keep =
          hn::And(hn::FirstN(kInts, groups - g),
                  Lt(RanksOf(best.data(), g, groups), hn::Set(kInts, args_.groups_kept)));
      if (!hn::AllFalse(kInts, hn::And(keep, Eq(hn::Load(kInts, &best[g]),
                                                hn::Set(kInts, kKeyOfMinusInfinity)))))
        return 0;
      kept |= static_cast<uint32_t>(hn::BitsFromMask(kInts, keep)) << g;
    }
    return kept;
  }

  bool PickFrom(int32_t* keys, int count) {
    std::fill(keys + count, keys + Padded(count), kExcluded);
    return PickTopKeys(keys, Padded(count), args_.topk, picks_);
  }

  void PickInRuns() {
    const int size = experts_ / args_.runs;
    const int each = args_.topk / args_.runs;
    for (int run = 0; run < args_.runs; ++run) {
      std::copy_n(&keys_[ptrdiff_t{run} * size], size, kept_keys_);
      std::fill(kept_keys_ + size, kept_keys_ + Padded(size), kExcluded);
      PickTopKeys(kept_keys_, Padded(size), each, kept_ids_);
      for (int i = 0; i < each; ++i) picks_[run * each + i] = run * size + kept_ids_[i];
    }
  }

  // False if no logit is finite.
  bool MaskNonFinite() {
    int masked = 0;
    for (int e = 0; e < experts_; ++e) {
      if (IsFinite(logits_[e])) continue;
      scores_[e] = 0;
      keys_[e] = kKeyOfMinusInfinity;
      ++masked;
    }
    return masked < experts_;
  }

  // Fills picks_. False if the row takes grouped_topk's fallback.
  bool Rank(bool all_finite) {
    MakeKeys();
    if (args_.runs > 1) {
      PickInRuns();
      return true;
    }
    if (!all_finite && args_.masks_non_finite && !MaskNonFinite() && args_.renormalize)
      return false;
    if (!args_.grouped) return PickFrom(keys_, experts_);
    uint32_t kept = BestGroups();
    if (kept == 0) {
      const auto masked = std::count(keys_, keys_ + experts_, kKeyOfMinusInfinity);
      return all_finite && experts_ - masked >= args_.topk && PickFrom(keys_, experts_);
    }
    for (int e = 0; !all_finite && e < experts_; ++e) {
      if (!IsFinite(logits_[e])) keys_[e] = kExcluded;
    }
    // Lines up the kept groups' keys.
    const int size = group_size_;
    int count = 0;
    for (int left = args_.groups_kept; left > 0; --left, kept &= kept - 1, count += size) {
      const int first = std::countr_zero(kept) * size;
      for (int i = 0; i < size; i += kLanes) {
        hn::StoreU(hn::LoadU(kInts, keys_ + first + i), kInts, kept_keys_ + count + i);
        hn::StoreU(hn::Iota(kInts, first + i), kInts, kept_ids_ + count + i);
      }
    }
    if (!PickFrom(kept_keys_, count)) return false;
    for (int slot = 0; slot < args_.topk; ++slot) picks_[slot] = kept_ids_[picks_[slot]];
    return true;
  }

  static constexpr int kRoom = kMaxExperts + 16;  // A vector may start at any expert.

  const SelectArgs& args_;
  const int experts_;
  const int padded_;
  const int group_size_;
  const bool unusual_;
  int64_t first_logit_ = 0;
  alignas(64) float bias_[kRoom];
  alignas(64) float logits_[kRoom];
  alignas(64) float scores_[kRoom];
  alignas(64) int32_t keys_[kRoom];
  alignas(64) int32_t kept_keys_[kRoom];
  alignas(64) int32_t kept_ids_[kRoom];
  alignas(64) int32_t picks_[kRoom];
};

}  // namespace

void SelectRows(const SelectArgs& shared_args, int32_t* id_copy, int32_t first, int32_t end) {
  const SelectArgs args = shared_args;  // A local copy cannot alias the outputs.
  RowSelector selector(args);
  const int32_t live_rows = LiveRows(args.live_rows, args.rows);
  for (int32_t row = first; row < end; ++row) {
    const RowWriter out(args, row, row < live_rows, id_copy);
    int written = args.topk;
    if (out.live() && ReadsLogits(args)) {
      selector.Write(out, row - first);
      written += args.shared_logits;
    } else {
      for (int slot = 0; slot < args.topk; ++slot) out.Unscored(slot);
    }
    for (int slot = written; slot < args.columns; ++slot) out.Shared(slot);
  }
}

}  // namespace moeroute::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moeroute::kernels {

HWY_EXPORT(SelectRows);

void SelectOnCpu(const SelectArgs& args, int32_t* id_copy, int32_t first, int32_t end) {
  HWY_DYNAMIC_DISPATCH(SelectRows)(args, id_copy, first, end);
}

}  // namespace moeroute::kernels
#endif
