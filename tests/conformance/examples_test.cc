// The worked examples of the operators' rules, with their literal results.
#include <cmath>

#include "tests/conformance/ways.h"

namespace moeroute::test {
namespace {

using enum DType;
using ScoringFunc::kSigmoid, ScoringFunc::kSoftmax;

Tensor EightLogits() { return RowOf({2, -2, 1, 1, 0, 0.5, -1, 1.5}); }
Tensor BiasOnFour() { return VectorOf({0, 0, 0, 0, 0.5, 0, 0, 0}); }
constexpr RouterConfig kGroupedSigmoid = {8, 3, 4, 2, kSigmoid, GroupScore::kAuto, true, 2.5};

TEST_P(Conformance, GroupedSigmoidCanDropTheLargestLogit) {
  Results out = Run(GroupedTopk{.scores = EightLogits(),
                                .bias = BiasOnFour(),
                                .num_expert_group = 4,
                                .topk_group = 2,
                                .topk = 3,
                                .renormalize = true,
                                .routed_scaling_factor = 2.5,
                                .scoring_func = kSigmoid});
  EXPECT_THAT(out["ids"], Are({4, 2, 3}));
  EXPECT_THAT(out["weights"], Near({0.637067, 0.931467, 0.931467}));
}

TEST_P(Conformance, GroupedSoftmaxScoresGroupsByMaximumWithoutABias) {
  GroupedTopk op = {.scores = EightLogits(),
                    .num_expert_group = 4,
                    .topk_group = 2,
                    .topk = 3,
                    .routed_scaling_factor = 16,
                    .scoring_func = kSoftmax};
  Results out = Run(op);
  EXPECT_THAT(out["ids"], Are({0, 7, 6}));
  EXPECT_THAT(out["weights"], Near({5.778556, 3.504872, 0.287697}));
  op.group_score = GroupScore::kTop2Sum;
  EXPECT_THAT(Run(op)["ids"], Are({0, 2, 3}));
}

TEST_P(Conformance, GroupedSkipsNonFiniteInputsAndFallsBackWithoutEnough) {
  GroupedTopk op = {.scores = RowOf({NAN, INFINITY, -INFINITY, 0.25, 0.75, 0.5, 0, -1}),
                    .bias = VectorOf(Values(8, 0)),
                    .num_expert_group = 2,
                    .topk_group = 2,
                    .topk = 3};
  Results out = Run(op);
  EXPECT_THAT(out["ids"], Are({4, 5, 3}));
  EXPECT_THAT(out["weights"], Are({0.75, 0.5, 0.25}));
  op.scores = RowOf(Values(8, NAN));
  op.topk = 4;
  op.routed_scaling_factor = 2.5;
  out = Run(op);
  EXPECT_THAT(out["ids"], Are({0, 1, 2, 3}));
  EXPECT_THAT(out["weights"], Are(Values(4, 0.25)));
}

TEST_P(Conformance, InputPrecisionMergesNearScores) {
  GroupedTopk op = {.scores = RowOf({3, 3.03125, 0, 0}, kBfloat16),
                    .bias = VectorOf(Values(4, 0)),
                    .num_expert_group = 1,
                    .topk_group = 1,
                    .topk = 1,
                    .scoring_func = kSigmoid};
  ExpectSame(Run(op), {{"ids", {1}}, {"weights", {0.953966}}});
  op.precision = Precision::kInput;
  ExpectSame(Run(op), {{"ids", {0}}, {"weights", {0.953125}}});
}

TEST_P(Conformance, SigmoidKeepsTheWeightsOfPaddingRows) {
  ExpectSame(
      Run(TopkSigmoid{.gating_output = MatrixOf(4, {0, 1, -1, 2, 1, 1, 1, 1, NAN, NAN, NAN, NAN}),
                      .bias = VectorOf({0, 0, 0.75, 0}),
                      .is_padding = VectorOf({0, 1, 0}, kBool),
                      .topk = 2,
                      .renormalize = true,
                      .routed_scaling_factor = 2}),
      {{"ids", {2, 3, -1, -1, 2, 0}},
       {"weights", {0.467831, 1.532169, 1, 1, 0, 0}},
       {"token_expert_indices", {0, 3, 1, 4, 2, 5}}});
}

TEST_P(Conformance, SoftmaxZeroesARowWithInfinity) {
  TopkSoftmax op = {.gating_output = MatrixOf(4, {1, 3, 2, 3, 0, INFINITY, 1, 2}), .topk = 3};
  Results out = Run(op);
  EXPECT_THAT(out["ids"], Are({1, 3, 2, 0, 1, 2}));
  EXPECT_THAT(out["weights"], Near({0.399486, 0.399486, 0.146963, 0, 0, 0}));
  op.renormalize = true;
  EXPECT_THAT(Run(op)["weights"], Near({0.422319, 0.422319, 0.155362, 0, 0, 0}));
}

TEST_P(Conformance, SaturatedScoresTieUnlessLogitsAreRanked) {
  TopkSigmoid op = {.gating_output = RowOf({18, 20, 0}), .topk = 1};
  EXPECT_THAT(Run(op)["ids"], Are({0}));
  op.select_on_logits = true;
  EXPECT_THAT(Run(op)["ids"], Are({1}));
}

TEST_P(Conformance, RenormalizingSurvivesAFactorThatOverflows) {
  EXPECT_THAT(Run(TopkSigmoid{.gating_output = RowOf({-80, -80}),
                              .topk = 2,
                              .renormalize = true,
                              .routed_scaling_factor = 1e6})["weights"],
              Near({5e5, 5e5}));
}

TEST_P(Conformance, AlignMapsBeforeOrAfterGrouping) {
  AlignBlockSize op = {
      .topk_ids = MatrixOf(2, {2, 0, 2, 3, -1, 2}, kInt32), .num_experts = 4, .block_size = 2};
  ExpectSame(Run(op), {{"sorted_token_ids", {1, 6, 0, 2, 5, 6, 3, 6, 6, 6}},
                       {"experts_ids", {0, 2, 2, 3, -1}},
                       {"num_tokens_post_pad", {8}}});
  op.expert_map = VectorOf({-1, -1, 1, 0}, kInt32);
  ExpectSame(Run(op), {{"sorted_token_ids", {3, 6, 0, 2, 5, 6, 6, 6, 6, 6}},
                       {"experts_ids", {0, 1, 1, -1, -1}},
                       {"num_tokens_post_pad", {6}}});
  op.map_after = true;
  ExpectSame(Run(op), {{"sorted_token_ids", {1, 6, 0, 2, 5, 6, 3, 6, 6, 6}},
                       {"experts_ids", {-1, 1, 1, 0, -1}},
                       {"num_tokens_post_pad", {8}}});
}

TEST_P(Conformance, AlignFillsLongerOutputsToTheirEnds) {
  ExpectSame(Run(AlignBlockSize{.topk_ids = RowOf({1}, kInt32),
                                .num_experts = 2,
                                .block_size = 2,
                                .out = {VectorOf(Values(5), kInt32), VectorOf(Values(3), kInt32)}}),
             {{"sorted_token_ids", {0, 1, 1, 1, 1}},
              {"experts_ids", {1, -1, -1}},
              {"num_tokens_post_pad", {2}}});
}

TEST_P(Conformance, AlignChecksWideIdsBeforeNarrowing) {
  EXPECT_THAT(Run(AlignBlockSize{.topk_ids = RowOf({0x1p32 + 1, 1, -0x1p32}, kInt64),
                                 .num_experts = 2,
                                 .block_size = 1})["sorted_token_ids"],
              Are({1, 3, 3}));
}

TEST_P(Conformance, BalancedWalksACycleShiftedBySourceRank) {
  const auto ids = [&](int64_t tokens, int64_t rank, int64_t topn) {
    return Run(Balanced{{}, tokens, 8, 3, 2, rank, topn})["ids"];
  };
  EXPECT_THAT(ids(2, 0, 2), Are({0, 1, 4, 5, 0, 1}));
  EXPECT_THAT(ids(2, 1, 2), Are({4, 5, 0, 1, 4, 5}));
  EXPECT_THAT(ids(3, 0, 0), Are({3, 2, 5, 7, 1, 6, 0, 4, 3}));
  EXPECT_THAT(ids(3, 1, 0), Are({7, 6, 1, 3, 5, 2, 4, 0, 7}));
  EXPECT_THAT(Run(Balanced{{}, 1, 16, 16, 1})["ids"],
              Are({11, 12, 7, 9, 3, 6, 2, 1, 13, 14, 8, 15, 5, 4, 10, 0}));
  ExpectSame(Run(Balanced{{}, 1, 256, 8, 8}),
             {{"ids", {187, 237, 183, 26, 81, 30, 147, 150}}, {"weights", Values(8, 0.125)}});
}

TEST_P(Conformance, SquareRootSoftplusRanksOrLooksUp) {
  const Tensor logits = RowOf({0, 2, -1, 1});
  Results out = Run(TopkSqrtSoftplus{.gating_output = logits,
                                     .bias = VectorOf({0, 0, 1, 0}),
                                     .topk = 2,
                                     .renormalize = true,
                                     .routed_scaling_factor = 1.5});
  EXPECT_THAT(out["ids"], Are({2, 1}));
  EXPECT_THAT(out["weights"], Near({0.416009, 1.083991}));
  ExpectSame(Run(TopkHash{.gating_output = logits,
                          .input_ids = VectorOf({1}, kInt64),
                          .tid2eid = MatrixOf(2, {1, 2, 0, 3}, kInt32),
                          .renormalize = true,
                          .routed_scaling_factor = 1.5}),
             {{"ids", {0, 3}}, {"weights", {0.631192, 0.868809}}});
}

TEST_P(Conformance, HashGivesNoExpertForABadTokenOrEntry) {
  ExpectSame(Run(TopkHash{.gating_output = MatrixOf(2, Values(6, 0)),
                          .input_ids = VectorOf({1, -1, 0}, kInt32),
                          .tid2eid = RowOf({2, 1}, kInt64),
                          .renormalize = true}),
             {{"ids", {-1, -1, -1, -1, -1, 1}}, {"weights", {0, 0, 0, 0, 0, 1}}});
}

TEST_P(Conformance, MapExpertsPicksReplicasByTokenHash) {
  ExpectSame(Run(MapExperts{.topk_ids = MatrixOf(2, {0, 2, 0, 2, 0, 1, -1, 2}, kInt32),
                            .logical_to_physical_map =
                                MatrixOf(3, {0, 4, 5, 1, -1, -1, 2, 6, -1, 3, -1, -1}, kInt64),
                            .logical_replica_count = VectorOf({3, 1, 2, 1}, kInt64),
                            .num_physical_experts = 7}),
             {{"ids", {0, 2, 0, 6, 5, 1, -1, 6}}, {"load", {2, 1, 1, 0, 0, 1, 2}}});
}

TEST_P(Conformance, SharedExpertsFollowTheRoutedOnes) {
  Route op = {.config = kGroupedSigmoid,
              .logits = EightLogits(),
              .bias = BiasOnFour(),
              .num_shared_experts = 1};
  ExpectSame(Run(op), {{"ids", {4, 2, 3, 8}}, {"weights", {0.637067, 0.931467, 0.931467, 1}}});
  op.shared_per_rank = true;
  op.ep_size = 2;
  op.ep_rank = 1;
  EXPECT_THAT(Run(op)["ids"], Are({5, 2, 3, 9}));
}

TEST_P(Conformance, DispatchLayoutCountsTokensByRankAndRoutesByExpert) {
  ExpectSame(Run(DispatchLayout{MatrixOf(2, {0, 1, 1, 2, -1, 3}, kInt64), {}, 4, 2}),
             {{"num_tokens_per_rank", {2, 2}},
              {"num_tokens_per_expert", {1, 2, 1, 1}},
              {"is_token_in_rank", {1, 0, 1, 1, 0, 1}}});
}

TEST_P(Conformance, DispatchPlanOrdersRoutesByExpert) {
  const Tensor weights = MatrixOf(2, {0.6, 0.4, 0.7, 0.3});
  ExpectSame(Run(DispatchPlan{MatrixOf(2, {3, 0, 1, 3}, kInt32), weights, {}, 2, 2}),
             {{"counts", {1, 1, 0, 2}},
              {"routed_per_rank", {2, 2}},
              {"segment_start", {0, 2}},
              {"expand_idx", {0, 1, 0, 1}},
              {"weights", {0.4, 0.7, 0.6, 0.3}}});
  EXPECT_THAT(
      Run(DispatchPlan{MatrixOf(2, {3, 0, -1, 3}, kInt32), weights, {}, 2, 2})["segment_start"],
      Are({1, 2}));
}

TEST_P(Conformance, LeastLoadedFillsTheEmptierRank) {
  const MapExperts op = {
      .topk_ids = MatrixOf(1, {0, 1, 0, 1, 0, 0}, DType::kInt32),
      .logical_to_physical_map = MatrixOf(2, {0, 2, 1, -1, 3, -1}, DType::kInt32),
      .logical_replica_count = VectorOf({2, 1, 1}, DType::kInt32),
      .num_physical_experts = 4,
      .replica_choice = ReplicaChoice::kLeastLoaded,
      .ep_size = 2};
  ExpectSame(Run(op), {{"ids", {0, 1, 2, 1, 2, 2}}, {"load", {1, 2, 3, 0}}});
}

TEST_P(Conformance, EachGroupGivesItsBestInTurn) {
  const Route op = {.config = {.num_experts = 4,
                               .topk = 2,
                               .num_expert_group = 2,
                               .topk_group = 2,
                               .renormalize = true,
                               .rule = Rule::kEachGroup},
                    .logits = RowOf({0, 1, 3, 2})};
  ExpectSame(Run(op), {{"ids", {1, 2}}, {"weights", {0.119203, 0.880797}}});
}

TEST_P(Conformance, SharedLogitsKeepTheirProportionsWhereSigmoidsUnderflow) {
  const Route op = {.config = {.num_experts = 2,
                               .topk = 1,
                               .scoring_func = ScoringFunc::kSigmoid,
                               .renormalize = true,
                               .num_shared_logits = 1},
                    .logits = RowOf({-200, -300, -202})};
  ExpectSame(Run(op), {{"ids", {0, 2}}, {"weights", {0.880797, 0.119203}}});
}

TEST_P(Conformance, AReplayWeighsTheGivenExperts) {
  const Route op = {.config = {.num_experts = 4, .topk = 3, .renormalize = true},
                    .logits = RowOf({0, 9, 2, 9}),
                    .replay_ids = MatrixOf(3, {0, 4, 2}, DType::kInt64)};
  ExpectSame(Run(op), {{"ids", {0, -1, 2}}, {"weights", {0.119203, 0, 0.880797}}});
}

}  // namespace
}  // namespace moeroute::test
