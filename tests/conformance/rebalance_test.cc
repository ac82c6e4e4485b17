// What any placement must keep to. tests/python/test_balance.py checks how good they are.
#include <cmath>

#include "tests/conformance/generator.h"
#include "tests/conformance/ways.h"
#include "tests/reference/placement.h"

namespace moeroute::test {
namespace {

using enum DType;

TEST(Placements, KeepEveryRuleAndLoseNoBalanceThatTheyHad) {
  for (uint64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    Generator generate(seed);
    auto op = std::get<Rebalance>(generate.Call(Operator(Rebalance()).index()));
    const Rebalance::Outputs first = OrDie(Router::Local().Run(op));
    EXPECT_EQ(BrokenRule(op, first.physical_to_logical_map), "") << seed;
    if (op.max_moves >= 0) continue;

    op.current = first.physical_to_logical_map;
    for (int64_t layer = 0; layer < op.load.rows(); ++layer)
      Set(op.load, layer, generate.Between(0, op.load.columns() - 1), 512);
    const Values kept = Describe(op, op.current)["balance"];
    for (const int64_t most : {0, 3, -1}) {
      op.max_moves = most;
      const Rebalance::Outputs second = OrDie(Router::Local().Run(op));
      EXPECT_EQ(BrokenRule(op, second.physical_to_logical_map), "") << seed;
      for (int64_t layer = 0; layer < op.load.rows(); ++layer)
        EXPECT_GE(At(second.balance, layer), kept[layer] - 1e-6) << seed;
    }
  }
}

TEST_P(Conformance, RebalancesWithOneMoveWhereThatDoes) {
  // The spare slot goes from expert 0 to expert 2, which then has 4 on each rank.
  Results results = Run(Rebalance{.load = RowOf({2, 2, 8}),
                                  .current = RowOf({0, 2, 1, 0}, kInt64),
                                  .num_physical_experts = 4,
                                  .ep_size = 2});
  EXPECT_THAT(results["physical_to_logical_map"], Are({0, 2, 1, 2}));
  EXPECT_THAT(results["logical_to_physical_map"], Are({0, -1, 2, -1, 1, 3}));
  EXPECT_THAT(results["logical_replica_count"], Are({1, 1, 2}));
  EXPECT_THAT(results["balance"], Are({1}));
  EXPECT_THAT(results["moves"], Are({1}));
}

TEST_P(Conformance, RebalanceNamesWhatItRefuses) {
  const auto with = [this](const auto& change) {
    Rebalance op = {
        .load = MatrixOf(4, {1, 2, 3, 4, 5, 6, 7, 8}), .num_physical_experts = 6, .ep_size = 2};
    change(op);
    return router_.Run(std::get<Rebalance>(Place(op)), options());
  };
  EXPECT_OK(with([](Rebalance&) {}));
  for (const double bad : {-1.0, double{NAN}, double{INFINITY}}) {
    EXPECT_THAT(with([&](Rebalance& op) { Set(op.load, 1, 2, bad); }),
                IsInvalid(absl::StrCat("load[1][2] must be finite and not negative, got ", bad)));
  }
  EXPECT_THAT(
      with([](Rebalance& op) { op.num_physical_experts = 2; }),
      IsInvalid("num_physical_experts must be between the expert count (4) and 4096, got 2"));
  EXPECT_THAT(with([](Rebalance& op) { op.ep_size = 4; }),
              IsInvalid("ep_size must be a positive divisor of num_physical_experts (6), got 4"));
  EXPECT_THAT(with([](Rebalance& op) { op.num_nodes = 2; }),
              IsInvalid("divisor of ep_size (2) and of num_expert_group (1), got 2"));
  EXPECT_THAT(with([](Rebalance& op) { op.max_moves = 5; }),
              IsInvalid("max_moves must not be given without current, got 5"));
  EXPECT_THAT(with([](Rebalance& op) { op.current = RowOf({0, 1, 2, 3}, kInt32); }),
              IsInvalid("current must have a row for each of load's layers (2), got 1"));
  EXPECT_THAT(with([](Rebalance& op) { op.current = MatrixOf(1, {0, 4}, kInt32); }),
              IsInvalid("current[1][0] must be -1 or below the expert count (4), got 4"));
  EXPECT_THAT(with([](Rebalance& op) {
                op.current = MatrixOf(3, {0, 1, 2, 0, 1, 2}, kInt32);
                op.max_moves = 5;
              }),
              IsInvalid("max_moves must be at least the 6 that fill every slot"));
  EXPECT_THAT(with([](Rebalance& op) {
                op.load = MatrixOf(1, Values(65));
                op.num_physical_experts = 4096;
              }),
              IsInvalid("layers times num_physical_experts must be at most 262144, got 65 times"));
}

}  // namespace
}  // namespace moeroute::test
