// The one definition of exp, log1p and the scoring functions. It uses only operations that IEEE 754
// rounds exactly, so CUDA and every CPU instruction set give the same bits.
//
// Included inside a namespace that provides the types Float and Int, the operations used here, and
// MOEROUTE_SCORING as the functions' specifiers. So there is no include guard.

// "Tame" logits are finite and smaller than this in magnitude. For them no step overflows or meets
// a subnormal, so <true> leaves out the handling of that. Its bits are the same.
inline constexpr float kTameLimit = 40.0F;

// Within 1 ulp. The result for NaN is unspecified.
template <bool kTame>
MOEROUTE_SCORING Float Exp(Float x) {
  if constexpr (!kTame) x = Min(Max(x, Splat(-104.0F)), Splat(89.0F));
  // x = n ln 2 + r. Adding kRound leaves n in the low bits.
  constexpr float kRound = 0x1.8p23F;
  const Float rounded = Fma(x, Splat(1.442695F), Splat(kRound));
  const Float n = Sub(rounded, Splat(kRound));
  const Float r = Fma(n, Splat(1.9046542e-09F), Fma(n, Splat(-0.6931472F), x));
  // Minimax for |r| <= ln 2 / 2, relative error 3.2e-9.
  Float p = Fma(Splat(1.3820967e-03F), r, Splat(8.368672e-03F));
  p = Fma(p, r, Splat(4.1668262e-02F));
  p = Fma(p, r, Splat(1.6666521e-01F));
  p = Fma(p, r, Splat(4.9999994e-01F));
  p = Fma(p, r, Splat(1.0F));
  p = Fma(p, r, Splat(1.0F));
  if constexpr (kTame) {
    return FromBits(Add(Bits(p), ShiftLeft<23>(Bits(rounded))));
  } else {
    // 2^n in two factors: the first product is exact, and the second rounds once.
    const Int whole = Sub(Bits(rounded), Bits(Splat(kRound)));
    const Int half = ShiftRight<1>(whole);
    return Mul(FromBits(Add(Bits(p), ShiftLeft<23>(half))),
               FromBits(Add(Bits(Splat(1.0F)), ShiftLeft<23>(Sub(whole, half)))));
  }
}

// For u in [0, 1]: minimax, relative error 5.3e-9.
MOEROUTE_SCORING Float Log1p(Float u) {
  Float p = Fma(Splat(-3.2904686e-03F), u, Splat(2.0086242e-02F));
  p = Fma(p, u, Splat(-5.745723e-02F));
  p = Fma(p, u, Splat(1.0661128e-01F));
  p = Fma(p, u, Splat(-1.534488e-01F));
  p = Fma(p, u, Splat(1.9692102e-01F));
  p = Fma(p, u, Splat(-2.4958019e-01F));
  p = Fma(p, u, Splat(3.3330464e-01F));
  p = Fma(p, u, Splat(-4.999993e-01F));
  return Fma(Mul(p, u), u, u);
}

// The result for NaN is unspecified.
template <bool kTame>
MOEROUTE_SCORING Float Sigmoid(Float x) {
  return Reciprocal<kTame>(Add(Splat(1.0F), Exp<kTame>(Neg(x))));
}

// The result for NaN and +inf is unspecified.
template <bool kTame>
MOEROUTE_SCORING Float SqrtSoftplus(Float x) {
  return SquareRoot<kTame>(Add(Max(x, Splat(0.0F)), Log1p(Exp<kTame>(Neg(Abs(x))))));
}

// Adds a softmax term to the two sums that SoftmaxSum() reads.
MOEROUTE_SCORING void AddSoftmaxTerm(Float term, Int& coarse, Int& fine) {
  const Float on_grid = Add(term, Splat(kCoarseGrid));
  const Float rest = Sub(term, Sub(on_grid, Splat(kCoarseGrid)));
  coarse = Add(coarse, Bits(on_grid));
  fine = Add(fine, Bits(Add(rest, Splat(kFineGrid))));
}

// The score of any logit under an element-wise scoring function. Under grouped_topk's rules a NaN
// stays NaN, and so ranks last; otherwise a score that would not be finite is 0.
template <ScoringFunc kScoring, bool kTame>
MOEROUTE_SCORING Float ElementScore(Float x, bool grouped) {
  if constexpr (kTame) {
    return kScoring == ScoringFunc::kSigmoid ? Sigmoid<true>(x) : SqrtSoftplus<true>(x);
  } else if constexpr (kScoring == ScoringFunc::kSigmoid) {
    return IfThenElse(Eq(x, x), Sigmoid<false>(x), grouped ? x : Splat(0.0F));
  } else {
    static_assert(kScoring == ScoringFunc::kSqrtSoftplus);
    return IfThenElse(Lt(x, Splat(__builtin_huge_valf())), SqrtSoftplus<false>(x), Splat(0.0F));
  }
}
