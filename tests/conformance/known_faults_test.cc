// Faults that other routing kernels have shipped, each as a small case with the right result.
#include <cmath>

#include "tests/conformance/ways.h"

namespace moeroute::test {
namespace {

using enum DType;
using ScoringFunc::kSigmoid;

GroupedTopk Grouped(const Values& logits, const Values& bias, int64_t groups, int64_t kept,
                    int64_t topk) {
  return {.scores = RowOf(logits),
          .bias = VectorOf(bias),
          .num_expert_group = groups,
          .topk_group = kept,
          .topk = topk,
          .scoring_func = kSigmoid};
}

AlignBlockSize Align(const Values& ids, int64_t experts, int64_t block_size) {
  return {.topk_ids = MatrixOf(1, ids, kInt32), .num_experts = experts, .block_size = block_size};
}

void ExpectAligned(Results out, const Values& sorted, const Values& experts) {
  EXPECT_THAT(out["num_tokens_post_pad"], Are({static_cast<double>(sorted.size())}));
  out["sorted_token_ids"].resize(sorted.size());
  out["experts_ids"].resize(experts.size());
  EXPECT_THAT(out["sorted_token_ids"], Are(sorted));
  EXPECT_THAT(out["experts_ids"], Are(experts));
}

TEST_P(Conformance, NonFiniteRowsGiveDistinctIdsAndFiniteWeights) {
  for (const double value : {NAN, INFINITY, -INFINITY}) {
    Results out =
        Run(TopkSoftmax{.gating_output = RowOf(Values(4, value)), .topk = 2, .renormalize = true});
    EXPECT_THAT(out["ids"], Are({0, 1}));
    EXPECT_THAT(out["weights"], Are({0, 0}));
  }
}

TEST_P(Conformance, OneNanZeroesASoftmaxRowAndRanksLastAmongLogits) {
  TopkSoftmax op = {.gating_output = RowOf({NAN, 1, 2, 0}), .topk = 2, .renormalize = true};
  Results out = Run(op);
  EXPECT_THAT(out["ids"], Are({0, 1}));
  EXPECT_THAT(out["weights"], Are({0, 0}));
  op.select_on_logits = true;
  EXPECT_THAT(Run(op)["ids"], Are({2, 1}));
}

TEST_P(Conformance, AllLogitsMayBeNegative) {
  Results out =
      Run(TopkSoftmax{.gating_output = MatrixOf(4, {-9, -7, -8, -6, -1009, -1007, -1008, -1006}),
                      .topk = 2,
                      .renormalize = true});
  EXPECT_THAT(out["ids"], Are({3, 1, 3, 1}));
  EXPECT_THAT(out["weights"], Near({0.731059, 0.268941, 0.731059, 0.268941}));
}

TEST_P(Conformance, DroppedGroupsLoseToNegativeKeys) {
  ExpectSame(Run(Grouped(Values(4, 0), {-1, -2, -3, -4}, 2, 1, 2)),
             {{"ids", {0, 1}}, {"weights", {0.5, 0.5}}});
}

TEST_P(Conformance, WithABiasAGroupScoresItsBestTwo) {
  ExpectSame(Run(Grouped(Values(4, 0), {0.4, -0.4, 0.2, 0.1}, 2, 1, 1)),
             {{"ids", {2}}, {"weights", {0.5}}});
}

TEST_P(Conformance, BiasIsNotNarrowedToTheLogits) {
  GroupedTopk op = Grouped(Values(4, 0), {7.000, 7.004, 7.008, 7.012}, 1, 1, 2);
  op.scores = RowOf(Values(4, 0), kBfloat16);
  EXPECT_THAT(Run(op)["ids"], Are({3, 2}));
  EXPECT_THAT(Run(TopkSigmoid{.gating_output = op.scores, .bias = op.bias, .topk = 2})["ids"],
              Are({3, 2}));
}

TEST_P(Conformance, TiesGoToTheLowerIdInEveryRow) {
  for (const size_t rows : {1, 33, 1000}) {
    GroupedTopk op = Grouped(Values(8, 0), Values(8, 0), 4, 2, 3);
    op.scores = MatrixOf(8, Values(8 * rows, 0));
    const Values ids = Run(op)["ids"];
    for (size_t i = 0; i < 3 * rows; ++i) ASSERT_EQ(ids[i], i % 3);
  }
  EXPECT_THAT(Run(GroupedTopk{.scores = RowOf({-0.0, 0, -0.0}),
                              .num_expert_group = 1,
                              .topk_group = 1,
                              .topk = 3})["ids"],
              Are({0, 1, 2}));
}

TEST_P(Conformance, GroupSizeNeedNotBeAPowerOfTwo) {
  ExpectSame(Run(Grouped({-6, -5, -4, -3, -2, -1}, Values(6, -1), 2, 1, 2)),
             {{"ids", {5, 4}}, {"weights", {0.268941, 0.119203}}});
  for (const size_t experts : {160, 384, 896}) {
    Values logits(experts, -30);
    logits.back() = -1;
    const auto last = static_cast<double>(experts - 1);
    EXPECT_THAT(Run(Grouped(logits, Values(experts, -1), 8, 1, 2))["ids"],
                Are({last, (last + 1) * 7 / 8}));
  }
}

TEST_P(Conformance, RenormalizingVanishingScoresStaysFinite) {
  const auto weights = [&](double logit, bool grouped) {
    GroupedTopk op = Grouped({logit, logit, 0, 0}, {9, 8, 0, 0}, 1, 1, 2);
    op.renormalize = true;
    if (grouped) return Run(op)["weights"];
    return Run(TopkSigmoid{
        .gating_output = op.scores, .bias = op.bias, .topk = 2, .renormalize = true})["weights"];
  };
  EXPECT_THAT(weights(-200, true), Are({0, 0}));
  EXPECT_THAT(weights(-200, false), Are({0, 0}));
  EXPECT_THAT(weights(-50, true), Near({0.018571, 0.018571}));  // Only groups add 1e-20.
  EXPECT_THAT(weights(-50, false), Near({0.5, 0.5}));
}

TEST_P(Conformance, WeightsAreScoresWithoutRenormalizing) {
  for (const DType dtype : {kFloat32, kFloat16, kBfloat16}) {
    Results out = Run(TopkSoftmax{
        .gating_output = RowOf({0, std::log(2), std::log(3), std::log(4)}, dtype), .topk = 2});
    EXPECT_THAT(out["ids"], Are({3, 2}));
    EXPECT_THAT(out["weights"], testing::Pointwise(testing::DoubleNear(3e-3), {0.4, 0.3}));
  }
}

TEST_P(Conformance, LogitsMayBeASliceOfAWiderBuffer) {
  misalignment_ = 1;
  for (const DType dtype : {kFloat32, kBfloat16}) {
    Tensor logits = MatrixOf(3, {1, 2, 99, 4, 3, 99}, dtype);
    logits.shape[1] = 2;
    logits.row_stride = 3;
    EXPECT_THAT(Run(TopkSoftmax{.gating_output = logits, .topk = 1})["ids"], Are({1, 0}));
  }
}

TEST_P(Conformance, EmptyBatchesAreValid) {
  const Tensor logits = MatrixOf(6, {});
  EXPECT_THAT(Run(TopkSigmoid{.gating_output = logits, .topk = 2})["ids"], Are({}));
  EXPECT_THAT(
      Run(GroupedTopk{.scores = logits, .num_expert_group = 2, .topk_group = 1, .topk = 2})["ids"],
      Are({}));
  ExpectAligned(Run(Align({}, 6, 4)), {}, {});
  Results out = Run(Route{.config = {6, 2},
                          .logits = logits,
                          .ep_size = 2,
                          .record_load = true,
                          .dispatch_layout = true,
                          .dispatch_plan = true,
                          .block_size = 4});
  EXPECT_THAT(out["num_tokens_post_pad"], Are({0}));
  EXPECT_THAT(out["counts"], Are(Values(6, 0)));
}

TEST_P(Conformance, RowsPastTheLiveCountGetNoExperts) {
  Results out = Run(Route{.config = {2, 2},
                          .logits = MatrixOf(2, {1, 0, 0, 1, NAN, NAN}),
                          .live_rows = VectorOf({2}, kInt32),
                          .block_size = 1});
  EXPECT_THAT(out["ids"], Are({0, 1, 1, 0, -1, -1}));
  EXPECT_THAT(out["sorted_token_ids"], Are({0, 3, 1, 2, 6, 6}));
}

TEST_P(Conformance, AlignTakesMoreExpertsThanABlockHasThreads) {
  for (const int experts : {1023, 1024, 1025, 4096}) {
    const double last = experts - 1;
    ExpectAligned(Run(Align({last, 0, last}, experts, 2)), {1, 3, 0, 2}, {0, last});
  }
}

TEST_P(Conformance, AlignDropsIdsThatAreNotExperts) {
  ExpectAligned(Run(Align({0, -1, 2, 0}, 3, 2)), {0, 3, 2, 4}, {0, 2});
  AlignBlockSize op = Align({0, 2, 1, 7}, 3, 2);
  op.expert_map = VectorOf({-1, 0, 1}, kInt32);
  ExpectAligned(Run(op), {2, 4, 1, 4}, {0, 1});
  op.map_after = true;
  ExpectAligned(Run(op), {0, 4, 2, 4, 1, 4}, {-1, 0, 1});
}

TEST_P(Conformance, AlignNeedsNoClearedMemory) {
  AlignBlockSize op = Align({1, 1}, 4, 4);
  op.out = {VectorOf(Values(14), kInt32), VectorOf(Values(4), kInt32)};
  Values sorted = {0, 1};
  sorted.resize(14, 2);
  for (int call = 0; call < 2; ++call) {
    ExpectSame(Run(op), {{"sorted_token_ids", sorted},
                         {"experts_ids", {1, -1, -1, -1}},
                         {"num_tokens_post_pad", {4}}});
  }
}

TEST_P(Conformance, AlignIsStableOverRepeatedLaunches) {
  Values ids(65536);
  Values sorted(65538, 65536);
  for (int i = 0; i < 65536; ++i) {
    ids[i] = i % 2;
    sorted[i % 2 * 32768 + i / 2] = i;
  }
  Operator op = Place(Align(ids, 2, 2));
  for (int launch = 0; launch < 100; ++launch) {
    ASSERT_OK(RunOn(router_, op, options()));
    ASSERT_TRUE(Read(op)["sorted_token_ids"] == sorted) << "launch " << launch;
  }
}

TEST_P(Conformance, AModelsOwnEpsilonHoldsWithOneGroup) {
  const Route op = {.config = OrDie(RouterConfig::FromJson(
                        R"({"model_type": "glm4_moe", "n_routed_experts": 4,
                            "num_experts_per_tok": 2, "routed_scaling_factor": 2.5})")),
                    .logits = RowOf({-60, -61, 0, 0}),
                    .bias = VectorOf({9, 8, 0, 0})};
  EXPECT_THAT(Run(op)["weights"],
              testing::Pointwise(testing::DoubleNear(1e-9), {2.189e-6, 8.053e-7}));
}

TEST_P(Conformance, MaskedExpertsAreNoReasonToFallBack) {
  constexpr double kMasked = -INFINITY;
  ExpectSame(Run(Grouped(Values(4, 0), {kMasked, kMasked, 0, 0.1}, 2, 2, 1)),
             {{"ids", {3}}, {"weights", {0.5}}});
  EXPECT_THAT(Run(Grouped(Values(4, 0), {kMasked, kMasked, kMasked, 0}, 2, 1, 1))["ids"], Are({3}));
  EXPECT_THAT(Run(Grouped(Values(4, 0), {kMasked, 0, kMasked, 1}, 2, 1, 2))["ids"], Are({3, 1}));
  EXPECT_THAT(Run(Grouped(Values(4, 0), {kMasked, kMasked, kMasked, 0}, 2, 2, 2))["ids"],
              Are({0, 1}));
  ExpectSame(Run(Grouped({0, NAN, 0, 0}, {kMasked, kMasked, 0, 0.1}, 2, 2, 1)),
             {{"ids", {0}}, {"weights", {1}}});
}

TEST_P(Conformance, AGroupOfOneScoresItsKey) {
  EXPECT_THAT(Run(Grouped({0, 0, 2, 0, 0, 1, 0, 0}, Values(8, 0), 8, 2, 2))["ids"], Are({2, 5}));
}

TEST_P(Conformance, TheFirstRanksHoldTheExpertsThatAreLeftOver) {
  const Tensor ids = MatrixOf(2, {2, 8}, kInt32);
  EXPECT_THAT(Run(DispatchLayout{ids, {}, 10, 4})["num_tokens_per_rank"], Are({1, 0, 0, 1}));
  EXPECT_THAT(Run(AppendSharedExperts{RowOf({1, 1}), ids, {}, {}, 10, 1, 1, true, 4, 2})["ids"],
              Are({2, 11, 10}));
  EXPECT_THAT(Run(Balanced{{}, 2, 10, 2, 4, 1, 1})["ids"], Are({3, 6, 8, 0}));
}

TEST_P(Conformance, ForcedBalanceIsOverThePhysicalSlots) {
  Route op = {
      .config = {6, 2},
      .logits = MatrixOf(6, Values(24, 0)),
      .ep_size = 4,
      .balanced = true,
      .logical_to_physical_map = MatrixOf(2, {0, 6, 1, 7, 2, -1, 3, -1, 4, -1, 5, -1}, kInt32),
      .logical_replica_count = VectorOf({2, 2, 1, 1, 1, 1}, kInt32),
      .num_physical_experts = 8};
  Values received(4, 0);
  for (op.ep_rank = 0; op.ep_rank < 4; ++op.ep_rank) {
    Results out = Run(op);
    for (const double id : out["ids"]) ++received[static_cast<size_t>(id) / 2];
  }
  EXPECT_THAT(received, Are({8, 8, 8, 8}));
}

TEST_P(Conformance, ABalancedRouteOverMoreSlotsThanExpertsReadsNoBias) {
  Route op = {.config = {2, 1},
              .logits = MatrixOf(2, Values(4, 0)),
              .ep_size = 2,
              .balanced = true,
              .logical_to_physical_map = MatrixOf(1, {0, 1}, kInt32),
              .logical_replica_count = VectorOf({1, 1}, kInt32),
              .num_physical_experts = 4096};
  const Results unbiased = Run(op);
  op.bias = VectorOf({0, 1});
  ExpectSame(Run(op), unbiased);
}

TEST_P(Conformance, ABiasMayBeSavedAsARow) {
  Route op = {.config = {4, 1}, .logits = RowOf(Values(4, 0)), .bias = RowOf({0, 0, 1, 0})};
  EXPECT_THAT(Run(op)["ids"], Are({2}));
  const Plan<Route> plan = OrDie(router_.MakePlan(op));
  ASSERT_OK(plan.Update({.bias = VectorOf({0, 1, 0, 0})}));
  EXPECT_THAT(ValuesOf(OrDie(plan.Run({.logits = op.logits})).ids), Are({1}));
}

}  // namespace
}  // namespace moeroute::test
