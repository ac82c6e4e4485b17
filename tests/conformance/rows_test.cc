// Quantize, Permute and Combine: worked examples, rounding, and the same stages within a route.
#include <cmath>

#include "kernels/engine/tensor_memory.h"
#include "kernels/route/tuning.h"
#include "tests/conformance/generator.h"
#include "tests/conformance/ways.h"

namespace moeroute::test {
namespace {

using enum DType;

Tensor ExampleIds() { return MatrixOf(2, {2, 0, 2, 3, -1, 2}, kInt32); }

TEST_P(Conformance, QuantizesByGroupsAndKeepsWhatIsNotFiniteToItself) {
  Quantize op = {RowOf({896, -34, 38, 0.001, 7, NAN, -INFINITY, -3.5, 0, 0, 0, 0}), 4};
  Results results = Run(op);
  EXPECT_THAT(results["scales"], Are({2, 1.0 / 64, 1e-10F / 448}));
  EXPECT_THAT(results["rows"], Near({448, -16, 20, 0, 448, NAN, NAN, -224, 0, 0, 0, 0}));
  op = {MatrixOf(2, {449, 3, 0, 0}), 0, /*power_of_two=*/true, /*transposed_scales=*/true};
  results = Run(op);
  EXPECT_THAT(results["scales"], Are({2, 0x1p-17, 0, 0}));
  EXPECT_THAT(results["rows"], Are({224, 1.5, 0, 0}));
}

// The quickest kernel has no division, so this goes through each quotient of 16-bit significands.
TEST_P(Conformance, QuantizesEveryQuotientToTheNearestValue) {
  for (const auto& [dtype, steps] : {std::pair(kBfloat16, 128), {kFloat16, 1024}}) {
    if (remote() && dtype == kFloat16) continue;
    Values values;
    for (int largest = steps; largest < 2 * steps; ++largest) {
      for (int step = 0; step < steps; ++step) {
        if (step % 8 == 0) values.insert(values.end(), 8, largest);
        values.push_back(std::ldexp(steps + step, dtype == kFloat16 ? -1 : -1 - largest % 19));
      }
    }
    Run(Quantize{MatrixOf(128, values, dtype), 16});
  }
}

TEST_P(Conformance, PermutesTheExample) {
  Results results = Run(Permute{.hidden_states = MatrixOf(1, {10, 11, 12}),
                                .topk_ids = ExampleIds(),
                                .num_experts = 4,
                                .block_size = 2});
  EXPECT_THAT(results["row_of_route"], Are({2, 0, 3, 6, -1, 4}));
  EXPECT_THAT(results["expert_of_row"], Are({0, -1, 2, 2, 2, -1, 3, -1, -1, -1}));
  EXPECT_THAT(results["expert_ends"], Are({1, 2, 5, 7}));
  EXPECT_THAT(results["rows"], Are({10, 0, 10, 11, 12, 0, 11, 0, 0, 0}));
}

TEST_P(Conformance, SkippedPaddingNeverShowsAnEarlierCallsRows) {
  Run(Permute{.hidden_states = MatrixOf(1, Values(30, 7)),
              .topk_ids = MatrixOf(1, Values(30, 0), kInt32),
              .num_experts = 1,
              .block_size = 1});
  Operator op = Place(Permute{.hidden_states = MatrixOf(1, {10, 11, 12}),
                              .topk_ids = ExampleIds(),
                              .num_experts = 4,
                              .block_size = 2,
                              .skip_padding = true,
                              .out = {MatrixOf(1, Values(10, 0))}});
  ASSERT_OK(RunOn(router_, op, options()));
  Values rows = Read(op)["rows"];
  // A router may lend its own memory, with what its own calls left there.
  for (int row = 0; remote() && !GetParam().tcp && row < 10; ++row) {
    if (row == 1 || row == 5 || row > 6) rows[row] = 0;
  }
  EXPECT_THAT(rows, Are({10, 0, 10, 11, 12, 0, 11, 0, 0, 0}));
}

TEST_P(Conformance, CombinesInTheOrderOfTheSlotsAndRoundsOnce) {
  // In bfloat16, 256 + 1 + 1 would stay 256. In another order, 2^24 + 1 - 2^24 would be 1.
  EXPECT_THAT(Run(Combine{.rows = MatrixOf(1, {256, 1, 1, 0x1p24, 1, -0x1p24}, kBfloat16),
                          .topk = 3})["hidden_states"],
              Are({258, 0}));
  EXPECT_THAT(Run(Combine{.rows = MatrixOf(1, {NAN, 3, 5}),
                          .weights = MatrixOf(2, {0.5, 2, NAN, 1, 1, 1}),
                          .row_of_route = MatrixOf(2, {2, 1, -1, 1, 3, 0x1p40}, kInt64),
                          .shared = MatrixOf(1, {100, 200, 300}),
                          .scale = 2})["hidden_states"],
              Are({117, 206, 300}));
}

TEST_P(Conformance, ARouteQuantizesAndPermutesAsTheOperatorsDo) {
  Random random(3);
  const Router cpu = Router::Local();
  for (const int64_t tokens : {0, 1, 5, kernels::kMaxFusedRows, 600}) {
    for (const bool permute : {false, true}) {
      SCOPED_TRACE(absl::StrCat(tokens, " tokens", permute ? ", permuted" : ""));
      const Route route = {.config = {16, 4},
                           .block_size = 8,
                           .hidden_states = NormalMatrix(random, tokens, 256, kBfloat16),
                           .gate_weight = NormalMatrix(random, 16, 256, kBfloat16),
                           .permute = permute,
                           .group_size = 128,
                           .transposed_scales = permute};
      Operator op = Place(route);
      ASSERT_OK(RunOn(router_, op, options()));
      Results results = Read(op);
      const Tensor ids = MatrixOf(4, results["ids"], kInt32);
      Results expected = permute ? Reference(Permute{.hidden_states = route.hidden_states,
                                                     .topk_ids = ids,
                                                     .num_experts = 16,
                                                     .block_size = 8,
                                                     .group_size = 128,
                                                     .transposed_scales = true})
                                       .results
                                 : Reference(Quantize{route.hidden_states}).results;
      if (!permute) expected.merge(Reference(AlignBlockSize{ids, {}, {}, 16, 8}).results);
      results.erase("ids");
      results.erase("weights");
      ExpectSame(results, expected);
    }
  }
}

TEST_P(Conformance, ARouteFromLogitsMakesAPermutationsTables) {
  Generator generate(9);
  for (const int64_t tokens : {3, 100, 700}) {
    Route op = RouteFor(Models()[0], tokens, kFloat32, generate.random());
    op.permute = true;
    op.block_size = 128;
    RunDecidable(op, generate.random());
  }
}

TEST_P(Conformance, RefusesBadRowsByName) {
  const Tensor states = MatrixOf(4, Values(12, 1));
  const Tensor weights = MatrixOf(2, Values(6, 1));
  const auto permute = [&](const auto& change) {
    Permute op = {
        .hidden_states = states, .topk_ids = ExampleIds(), .num_experts = 4, .block_size = 2};
    change(op);
    return op;
  };
  const std::vector<std::pair<Operator, std::string>> cases = {
      {Quantize{states, 3},
       "group_size must be 0 or a positive divisor of the hidden size (4), got 3"},
      {Quantize{states, -1}, "group_size must be between 0 and"},
      {Quantize{ExampleIds(), 2},
       "hidden_states.dtype must be one of (float32, float16, bfloat16), got int32"},
      {Quantize{VectorOf({1, 2}), 2}, "hidden_states must be a matrix"},
      {permute([](Permute& op) { op.block_size = 0; }), "block_size must be between 1 and"},
      {permute([](Permute& op) { op.hidden_states.shape[0] = 2; }),
       "hidden_states must have a row for each of topk_ids' (3), got float32 [2, 4]"},
      {permute([](Permute& op) { op.power_of_two = true; }),
       "power_of_two must be false without group_size"},
      {permute([](Permute& op) { op.num_local_experts = 2; }),
       "num_local_experts must be 0 or num_experts without expert_map, got 2"},
      {permute([&](Permute& op) { op.scales = weights; }), "scales must not be given unless"},
      {permute([](Permute& op) { op.hidden_states.dtype = kFloat8; }), "scales must be a matrix"},
      {Combine{states}, "topk must be between 1 and"},
      {Combine{states, weights},
       "rows must have a row for each route (3 tokens of 2) without row_of_route, got float32 [3, "
       "4]"},
      {Combine{states, weights, MatrixOf(1, {0, 1, 2}, kInt32)},
       "weights must have shape [3, 1] (tokens, topk), got float32 [3, 2]"},
      {Combine{states, weights, weights}, "row_of_route.dtype must be one of"},
      {Combine{states, weights, ExampleIds(), weights},
       "shared must be float32 [3, 4], like the result, got float32 [3, 2]"},
      {Combine{.rows = states, .topk = 1, .scale = INFINITY},
       "scale must be finite in float32, got inf"},
      {Route{.config = {4, 2}, .logits = states, .group_size = 2},
       "group_size must not be set without gate_weight"}};
  for (const auto& [bad, message] : cases) {
    Operator op = Place(bad);
    EXPECT_THAT(RunOn(router_, op, options()), IsInvalid(message));
  }
}

}  // namespace
}  // namespace moeroute::test
