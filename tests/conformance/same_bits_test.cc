// A million random rows for each scoring function, on every instruction set and on CUDA.
#include <hwy/targets.h>

#include <cmath>

#include "tests/conformance/ways.h"

namespace moeroute::test {
namespace {

constexpr int64_t kRows = 1 << 20;
constexpr int64_t kBatch = 1 << 16;
constexpr int64_t kExperts = 40;

// Scales from 2^-8 to 2^7 by row, so that scores come near ties, saturate and turn subnormal.
Route Batch(ScoringFunc scoring, int64_t batch) {
  Random random(batch);
  const bool grouped =
      scoring == ScoringFunc::kNone || (scoring != ScoringFunc::kSqrtSoftplus && batch % 2 == 0);
  const Model model = {"",
                       {kExperts, 8, grouped ? 4 : 1, grouped ? 2 : 1, scoring, GroupScore::kAuto,
                        batch % 3 == 0, 2.5},
                       batch % 4 < 2};
  Route op = RouteFor(model, kBatch, DType::kFloat32, random);
  for (int64_t i = 0; i < op.logits.size(); ++i) {
    op.logits.as<float>()[i] *= std::ldexp(1.0F, static_cast<int>(i / kExperts % 16) - 8);
  }
  return op;
}

class SameBits : public testing::TestWithParam<ScoringFunc> {
 protected:
  // `check` gets each batch, and the same with the best instruction set's outputs.
  static void ForBatches(const std::function<void(const Operator&, const Operator&)>& check) {
    for (int64_t batch = 0; batch < kRows / kBatch; ++batch) {
      const Operator op = Batch(GetParam(), batch);
      Operator expected = op;
      ASSERT_OK(RunOn(Router::Local(), expected));
      check(op, expected);
    }
  }
};

TEST_P(SameBits, OnEveryInstructionSet) {
  ForBatches([](const Operator& op, const Operator& expected) {
    for (const int64_t target : InstructionSets()) {
      Operator call = op;
      hwy::SetSupportedTargetsForTest(target);
      EXPECT_OK(RunOn(Router::Local(), call));
      hwy::SetSupportedTargetsForTest(0);
      EXPECT_EQ(FirstDifference(call, expected), "") << hwy::TargetName(target);
    }
  });
}

TEST_P(SameBits, OnCuda) {
  SKIP_WITHOUT_GPUS(1);
  ForBatches([](const Operator& op, const Operator& expected) {
    Operator call = CopiedTo(kGpu, op);
    ASSERT_OK(RunOn(Router::Local(), call));
    EXPECT_EQ(FirstDifference(call, expected), "");
  });
}

INSTANTIATE_TEST_SUITE_P(, SameBits,
                         testing::Values(ScoringFunc::kNone, ScoringFunc::kSigmoid,
                                         ScoringFunc::kSoftmax, ScoringFunc::kSqrtSoftplus),
                         [](const auto& info) { return kernels::NameOf(info.param); });

}  // namespace
}  // namespace moeroute::test
