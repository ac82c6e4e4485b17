// Each rule's refusal names the field, the rule and the value, and writes nothing.
#include "kernels/size_limits.h"
#include "tests/conformance/ways.h"

namespace moeroute::test {
namespace {

Tensor Zeros(size_t rows, int64_t columns, DType dtype = DType::kFloat32) {
  return MatrixOf(columns, Values(rows * columns), dtype);
}
Tensor Ids(int64_t columns, const Values& values) {
  return MatrixOf(columns, values, DType::kInt32);
}
Tensor Counts(const Values& values) { return VectorOf(values, DType::kInt32); }

// Expects a refusal of `valid` once `change` has been made to `op`, its copy.
#define EXPECT_REFUSED(change, message)                                 \
  do {                                                                  \
    auto op = valid;                                                    \
    change;                                                             \
    Operator placed = Place(op);                                        \
    EXPECT_THAT(RunOn(router_, placed, options()), IsInvalid(message)); \
  } while (false)

TEST_P(Conformance, BadGate) {
  const Gate valid = {Zeros(2, 6, DType::kBfloat16), Zeros(4, 6), VectorOf(Values(4))};
  Run(valid);
  EXPECT_REFUSED(op.hidden_states = VectorOf(Values(6)),
                 "hidden_states must be a matrix [tokens, hidden], got float32 [6]");
  EXPECT_REFUSED(op.hidden_states = Zeros(2, 6, DType::kInt32), "hidden_states.dtype must be");
  EXPECT_REFUSED(op.gate_weight = {},
                 "gate_weight must be a matrix [experts, hidden], got nothing");
  EXPECT_REFUSED(
      op.gate_weight = Zeros(6, 4),
      "gate_weight must be [experts, hidden], with the 6 columns of hidden_states, got [6, 4]");
  EXPECT_REFUSED(
      op.gate_weight = Zeros(4, 6, DType::kFloat16),
      "gate_weight.dtype must be float32 or that of hidden_states (bfloat16), got float16");
  EXPECT_REFUSED(op.gate_weight = Zeros(4097, 6),
                 "gate_weight's row count must be between 1 and the limit (4096), got 4097");
  EXPECT_REFUSED((op = {Zeros(1, 32769), Zeros(1, 32769)}),
                 "gate_weight's column count must be between 1 and the limit (32768), got 32769");
  EXPECT_REFUSED((op = {Zeros(65537, 1), Zeros(4096, 1)}),
                 "tokens times experts must be at most 268435456 for a gate, got 65537 times 4096");
  EXPECT_REFUSED(op.gate_bias = VectorOf(Values(6)),
                 "gate_bias must have shape [4] (one an expert), got float32 [6]");
}

TEST_P(Conformance, BadRouteFromHiddenStates) {
  const Route valid = {.config = {4, 2}, .hidden_states = Zeros(2, 6), .gate_weight = Zeros(4, 6)};
  EXPECT_REFUSED(op.logits = Zeros(2, 4), "logits must not be given with gate_weight");
  EXPECT_REFUSED(op.hidden_states = {}, "hidden_states must be a matrix [tokens, hidden]");
  EXPECT_REFUSED(op.gate_weight = {}, "hidden_states must not be given without gate_weight");
  EXPECT_REFUSED(op.gate_weight = Zeros(5, 6),
                 "gate_weight must have config.num_experts (4) rows, got 5");
  EXPECT_REFUSED(
      (op = {.config = op.config, .logits = Zeros(2, 4), .gate_bias = VectorOf(Values(4))}),
      "gate_bias must not be given without gate_weight");
  EXPECT_REFUSED(op.is_padding = VectorOf({0}, DType::kBool), "is_padding must have shape [2]");
}

TEST_P(Conformance, BadGroupedTopk) {
  const GroupedTopk valid = {Zeros(2, 8), VectorOf(Values(8)), {}, {}, 4, 2, 3};
  Run(valid);
  EXPECT_REFUSED(op.scores = {}, "scores must be a matrix [tokens, experts], got nothing");
  EXPECT_REFUSED(op.scores = Zeros(2, 8, DType::kInt32), "scores.dtype must be");
  EXPECT_REFUSED(op.scores = Zeros(1, 4100),
                 "scores must have between 1 and 4096 columns (experts), got 4100");
  EXPECT_REFUSED(op.bias = VectorOf(Values(7)),
                 "bias must have shape [8] (one an expert), got float32 [7]");
  EXPECT_REFUSED(op.num_expert_group = 0,
                 "num_expert_group must be between 1 and the limit (32), got 0");
  EXPECT_REFUSED(op.num_expert_group = 3,
                 "num_expert_group must be a positive divisor of the expert count (8), got 3");
  EXPECT_REFUSED(op.topk_group = 5, "topk_group must be between 1 and num_expert_group (4), got 5");
  EXPECT_REFUSED(op.topk = 5,
                 "topk must be between 1 and the experts of the kept groups (4), got 5");
  EXPECT_REFUSED(op.routed_scaling_factor = 1e39,
                 "routed_scaling_factor must be finite in float32, got 1e+39");
  EXPECT_REFUSED(op.scoring_func = ScoringFunc::kSqrtSoftplus, "scoring_func must be");
  EXPECT_REFUSED(op.ids_dtype = DType::kFloat32, "ids_dtype must be");
  EXPECT_REFUSED(op.is_padding = VectorOf({0}, DType::kBool), "is_padding must have shape [2]");
  EXPECT_REFUSED(op.live_rows = VectorOf({0}, DType::kInt64), "live_rows.dtype must be");
  EXPECT_REFUSED(op.out.ids = Zeros(2, 2, DType::kInt32),
                 "out.ids must be int32 [2, 3], got int32 [2, 2]");
}

TEST_P(Conformance, BadFlatTopk) {
  const TopkSigmoid valid = {Zeros(2, 4), VectorOf(Values(4)), {}, {}, 2};
  Run(valid);
  EXPECT_REFUSED(op.topk = 0, "topk must be between 1 and the expert count (4), got 0");
  EXPECT_REFUSED(op.topk = INT64_MAX,
                 "topk must be between 1 and the expert count (4), got 9223372036854775807");
  EXPECT_REFUSED(op.bias = VectorOf(Values(4), DType::kBfloat16), "bias.dtype must be");
  EXPECT_REFUSED(op.select_on_logits = true, "bias must not be given with select_on_logits");
}

TEST_P(Conformance, BadAlignment) {
  const AlignBlockSize valid = {.topk_ids = Ids(2, {0, 1}), .num_experts = 4, .block_size = 2};
  Run(valid);
  EXPECT_REFUSED(op.topk_ids = Zeros(1, 2), "topk_ids.dtype must be");
  EXPECT_REFUSED(op.num_experts = 4097,
                 "num_experts must be between 1 and the limit (4096), got 4097");
  EXPECT_REFUSED(op.block_size = 0, "block_size must be between 1 and");
  EXPECT_REFUSED(op.block_size = INT32_MAX,
                 "block_size must keep sorted_token_ids within 268435456 entries");
  EXPECT_REFUSED(op.expert_map = Counts({0}), "expert_map must have shape [4]");
  EXPECT_REFUSED(op.out.sorted_token_ids = Counts({0, 0, 0}),
                 "out.sorted_token_ids must be int32 [4] or longer");
}

TEST_P(Conformance, BadStages) {
  const Route valid = {.config = {8, 2},
                       .logits = Zeros(1, 8),
                       .ep_size = 2,
                       .balanced = true,
                       .dispatch_layout = true,
                       .dispatch_plan = true};
  Run(valid);
  EXPECT_REFUSED(op.config.topk = 9,
                 "config.topk must be between 1 and the expert count (8), got 9");
  EXPECT_REFUSED(op.logits = Zeros(1, 4), "logits must have config.num_experts (8) columns, got 4");
  EXPECT_REFUSED(op.ep_size = 9, "ep_size must be between 1 and the expert count (8), got 9");
  EXPECT_REFUSED(op.ep_rank = 2, "ep_rank must be between 0 and ep_size - 1 (1), got 2");
  EXPECT_REFUSED(op.topn_per_rank = 5,
                 "topn_per_rank must be between 0 and the experts a rank (4), got 5");
  EXPECT_REFUSED((op.topn_per_rank = 1, op.config.topk = 3),
                 "topn_per_rank times ep_size must be at least topk (3)");
  EXPECT_REFUSED(op.shared_per_rank = true,
                 "num_shared_experts must be 1 with shared_per_rank, got 0");
  EXPECT_REFUSED(op.logical_to_physical_map = Ids(1, Values(8)),
                 "logical_replica_count must be given");
  EXPECT_REFUSED(op.expert_map = Counts(Values(8)),
                 "expert_map must not be given without block_size");
  EXPECT_REFUSED(op.out.load = Counts(Values(8)),
                 "out.load must not be given, since this call does not produce it");
  EXPECT_REFUSED((op.balanced = false, op.config.hash_routing = true,
                  op.config.scoring_func = ScoringFunc::kSqrtSoftplus),
                 "tid2eid must be a matrix [vocabulary, topk], got nothing");
}

TEST_P(Conformance, BadRules) {
  const Route valid = {.config = {8, 2}, .logits = Zeros(1, 8)};
  EXPECT_REFUSED(op.config.renormalize_epsilon = -1,
                 "config.renormalize_epsilon must be between 0 and 1, got -1");
  EXPECT_REFUSED(op.config.jitter = 0.5, "config.jitter must be 0 without sparse_mixer, got 0.5");
  EXPECT_REFUSED((op.config.rule = Rule::kSparseMixer, op.config.topk = 3),
                 "config.topk must be between 1 and the limit of sparse_mixer (2), got 3");
  EXPECT_REFUSED((op.config.rule = Rule::kSparseMixer, op.bias = VectorOf(Values(8))),
                 "bias must not be given with sparse_mixer");
  EXPECT_REFUSED((op.config.rule = Rule::kBiasedLogits, op.config.num_expert_group = 2),
                 "config.rule must be topk or each_group with groups, got biased_logits");
  EXPECT_REFUSED(
      (op.config.rule = Rule::kEachGroup, op.config.num_expert_group = op.config.topk_group = 4),
      "config.topk must be a multiple of num_expert_group (4) with each_group, got 2");
  EXPECT_REFUSED(op.config.num_shared_logits = 2, "config.num_shared_logits must be 0 unless");
  EXPECT_REFUSED((op.config.num_shared_logits = 2, op.config.renormalize = true,
                  op.config.scoring_func = ScoringFunc::kSigmoid),
                 "logits must have config.num_experts + num_shared_logits (10) columns, got 8");
  EXPECT_REFUSED(op.expert_scale = Zeros(2, 8), "expert_scale must have shape [8]");
  EXPECT_REFUSED(op.replay_ids = Ids(3, {0, 1, 2}),
                 "replay_ids must have shape [1, 2] (tokens, topk), got int32 [1, 3]");
  EXPECT_REFUSED(op.replay_ids = Zeros(1, 2), "replay_ids.dtype must be");
  EXPECT_REFUSED(op.replica_choice = ReplicaChoice::kLeastLoaded,
                 "replica_choice must be hash without logical_to_physical_map, got least_loaded");
}

TEST_P(Conformance, BadLeastLoaded) {
  const MapExperts valid = {
      Ids(1, {0}), Ids(2, {0, 1}), Counts({2}), {}, {}, 2, ReplicaChoice::kLeastLoaded, 2};
  Run(valid);
  EXPECT_REFUSED(op.ep_size = 0,
                 "ep_size must be between 1 and the most for least_loaded (2), got 0");
  MapExperts crowded = valid;
  crowded.logical_to_physical_map = Ids(2, {0, 1, 1, 0});
  crowded.logical_replica_count = Counts({2, 1});
  EXPECT_THAT(router_.Run(crowded),
              IsInvalid("logical_replica_count must add up to at most num_physical_experts (2) "
                        "with least_loaded, got 3"));
}

TEST_P(Conformance, BadDispatch) {
  const DispatchPlan valid = {Ids(2, {0, 1}), Zeros(1, 2), {}, 2, 2};
  Run(valid);
  EXPECT_REFUSED(op.topk_weights = Zeros(2, 1),
                 "topk_weights must have the shape of topk_ids [1, 2], got [2, 1]");
  EXPECT_REFUSED(
      op.expert_per_rank = 2049,
      "expert_per_rank must be between 1 and the limit for this ffn_size (2048), got 2049");
  EXPECT_THAT(router_.Run(DispatchLayout{Ids(1, {0}), {}, 24, 12}),
              IsInvalid("ep_size must be at most 8 (one node) or a multiple of 8, got 12"));
  EXPECT_THAT(
      router_.Run(MapExperts{Ids(1, {0}), Ids(1, {0}), Counts({2}), {}, {}, 1}),
      IsInvalid("logical_replica_count[0] must be between 0 and the map's width (1), got 2"));
}

TEST_P(Conformance, BadPlacesAreRefusedBeforeAnythingIsWritten) {
  TopkSoftmax op = {.gating_output = Place(RowOf({0, 1})), .topk = 2};
  op.out.weights = Place(RowOf({7, 7}));
  op.out.ids = op.out.weights;
  op.out.ids.dtype = DType::kInt32;
  EXPECT_THAT(router_.Run(op, options()),
              IsInvalid("out.weights must not overlap another tensor, but overlaps out.ids"));
  op.out.ids.data = op.gating_output.data;
  EXPECT_THAT(router_.Run(op, options()),
              IsInvalid("out.ids must not overlap another tensor, but overlaps gating_output"));
  op.out.ids.data = op.gating_output.as<char>() + 1;
  EXPECT_THAT(router_.Run(op, options()),
              IsInvalid("out.ids must be aligned to its element size (4 bytes)"));
  op.out.ids = {};
  op.gating_output.data = nullptr;
  EXPECT_THAT(router_.Run(op, options()), IsInvalid("gating_output must have data"));
  EXPECT_THAT(Read(op)["weights"], Are({7, 7}));
}

TEST_P(Conformance, TooManyTokensAreRefusedUnread) {
  Tensor logits = Place(Zeros(1, 256));
  logits.shape[0] = 8388609;
  EXPECT_THAT(router_.Run(TopkSigmoid{.gating_output = logits, .topk = 1}, options()),
              IsInvalid("gating_output must have at most 1048576 rows (tokens), got 8388609"));
  EXPECT_THAT(router_.Run(Balanced{{}, kMaxTokens, 256, 65, 1}, options()),
              IsInvalid("tokens times topk must be at most 67108864"));
}

}  // namespace
}  // namespace moeroute::test
