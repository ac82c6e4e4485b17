#include "tests/conformance/generator.h"
#include "tests/conformance/ways.h"
#include "tests/support/graph.h"

namespace moeroute::test {
namespace {

using kernels::Field;
using kernels::Role;

Route Prototype(const Tensor& bias) {
  return {.config = {4, 1, 1, 1, ScoringFunc::kSigmoid},
          .logits = MatrixOf(4, {}),
          .bias = bias,
          .block_size = 2};
}

TEST_P(Conformance, PlansGiveWhatCallsGive) {
  for (size_t kind = 0; kind < std::variant_size_v<Operator>; ++kind) {
    Operator op = Generator(100 + kind).Call(kind);
    if (auto* hash = std::get_if<TopkHash>(&op)) hash->tid2eid = RowOf({0}, DType::kInt32);
    Operator call = WithTensors(op, [&](const Field& field) {
      return field.role == Role::kConstant ? Tensor() : Place(field.tensor());
    });
    std::visit(
        [&]<class Op>(Op& inputs) {
          const Plan<Op> plan = OrDie(router_.MakePlan(std::get<Op>(Place(op)), options().stream));
          inputs.out = OrDie(plan.Run(inputs, options()));
          Read(call);
        },
        call);
    ASSERT_OK(RunOn(Router::Local(), op));
    EXPECT_EQ(FirstDifference(call, op), "") << kernels::NameOfOperator(op);
  }
}

TEST_P(Conformance, APlanKeepsItsOwnConstantsUntilUpdated) {
  const Tensor bias = VectorOf({0, 0, 1, 0});
  const Plan<Route> plan = OrDie(router_.MakePlan(Prototype(bias)));
  Set(bias, 0, 0, 9);
  const auto ids = [&](size_t rows) {
    Route call = {.logits = Place(MatrixOf(4, Values(4 * rows, 0)))};
    call.out = OrDie(plan.Run(call, options()));
    return Read(call)["ids"];
  };
  EXPECT_THAT(ids(1), Are({2}));
  EXPECT_THAT(ids(3), Are({2, 2, 2}));
  ASSERT_OK(plan.Update({.bias = Place(VectorOf({0, 1, 0, 0}))}, options().stream));
  EXPECT_THAT(ids(2), Are({1, 1}));
  EXPECT_THAT(
      plan.Update({.bias = VectorOf({1, 0})}),
      IsInvalid("bias must keep the plan's dtype and shape (float32 [4]), got float32 [2]"));
  EXPECT_THAT(plan.Update({.expert_map = VectorOf({1, 0, 2, 3}, DType::kInt32)}),
              IsInvalid("only constants that the plan has, got expert_map"));
  EXPECT_THAT(ids(1), Are({1}));
}

TEST_P(Conformance, APlanGainsAPlacementOfAnyWidthAndDtype) {
  Route prototype = Prototype({});
  prototype.num_physical_experts = 3;
  EXPECT_THAT(router_.MakePlan(prototype),
              IsInvalid("num_physical_experts must be between the expert count (4) and 4096"));
  prototype.num_physical_experts = 6;
  const Plan<Route> plan = OrDie(router_.MakePlan(prototype));
  Route call = {.logits = Place(MatrixOf(4, {0, 1, 0, 0, 0, 1, 0, 0}))};
  call.out = OrDie(plan.Run(call, options()));
  EXPECT_THAT(Read(call)["ids"], Are({1, 1}));
  std::optional<Graph> graph;
  if (!remote() && GetParam().tensors.is_cuda())
    graph.emplace(options().stream, [&] { CHECK_OK(plan.Run(call, options()).status()); });

  const auto place = [&](int64_t width, const Values& own, DType dtype) {
    Values map(4 * width, -1);
    std::ranges::copy(own, map.begin() + width);
    const Values counts = {0, static_cast<double>(own.size()), 0, 0};
    return plan.Update({.logical_to_physical_map = Place(MatrixOf(width, map, dtype)),
                        .logical_replica_count = Place(VectorOf(counts, dtype))},
                       options().stream);
  };
  const auto ids = [&] {
    graph ? graph->Replay() : plan.Run(call, options()).IgnoreError();
    return Read(call)["ids"];
  };
  ASSERT_OK(place(1024, {4, 5}, DType::kInt64));
  EXPECT_THAT(ids(), Are({4, 5}));
  ASSERT_OK(place(1, {3}, DType::kUint32));
  EXPECT_THAT(ids(), Are({3, 3}));
  EXPECT_THAT(place(4, {0, 1, 2, 3}, DType::kInt32),
              IsInvalid("logical_replica_count[1] must be at most the plan's width (3), got 4"));
  EXPECT_THAT(place(1, {6}, DType::kInt32), IsInvalid("logical_to_physical_map[1][0] must be"));
  EXPECT_THAT(ids(), Are({3, 3}));
}

TEST_P(Conformance, APlanRefusesChangedMetadata) {
  const Plan<Route> plan = OrDie(router_.MakePlan(Prototype({})));
  EXPECT_THAT(
      plan.Run({.logits = RowOf(Values(4), DType::kBfloat16)}),
      IsInvalid("logits must have the plan's dtype and columns (float32, 4), got bfloat16 [1, 4]"));
  EXPECT_THAT(plan.Run({.logits = RowOf(Values(5))}), IsInvalid("got float32 [1, 5]"));
  EXPECT_THAT(plan.Run({.logits = RowOf(Values(4)), .bias = VectorOf(Values(4))}),
              IsInvalid("bias must not be given with a plan"));
  Route changed = Prototype({});
  changed.block_size = 4;
  EXPECT_THAT(plan.Run(changed), IsInvalid("block_size must be the plan's (2), got 4"));
}

TEST_P(Conformance, APlanRefusesABadTableWhereverItIs) {
  EXPECT_THAT(router_.MakePlan(TopkHash{MatrixOf(4, {}), VectorOf({}, DType::kInt32),
                                        Place(MatrixOf(2, {0, 1, 2, 4}, DType::kInt32))}),
              IsInvalid("tid2eid[1][1] must be an expert id below 4, got 4"));
  EXPECT_THAT(
      router_.MakePlan(MapExperts{.topk_ids = MatrixOf(1, {}, DType::kInt32),
                                  .logical_to_physical_map = Place(RowOf({5}, DType::kInt32)),
                                  .logical_replica_count = Place(VectorOf({1}, DType::kInt32)),
                                  .num_physical_experts = 2}),
      IsInvalid(
          "logical_to_physical_map[0][0] must be an id below num_physical_experts (2), got 5"));
}

}  // namespace
}  // namespace moeroute::test
