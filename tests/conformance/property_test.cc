// Seeded random calls, and both sides of every size at which another kernel is chosen.
#include <numeric>

#include "kernels/group/tuning.h"
#include "kernels/route/tuning.h"
#include "kernels/select/tuning.h"
#include "kernels/spread/tuning.h"
#include "tests/conformance/generator.h"
#include "tests/conformance/ways.h"

namespace moeroute::test {
namespace {

// A test an operator, so that slow tools can run them side by side. A local call is quick, so it
// gets more cases.
#define MOEROUTE_RANDOM_CALLS(Op)                                                  \
  TEST_P(Conformance, RandomCallsOf##Op) {                                         \
    const size_t kind = Operator(Op()).index();                                    \
    for (uint64_t turn = 0; turn < (remote() ? 4 : 80) && !HasFailure(); ++turn) { \
      Generator generate(turn * std::variant_size_v<Operator> + kind);             \
      const Operator op = generate.Call(kind);                                     \
      SCOPED_TRACE(turn);                                                          \
      misalignment_ = generate.Between(0, 2) / 2;                                  \
      RunDecidable(op, generate.random());                                         \
    }                                                                              \
  }
MOEROUTE_OPERATORS(MOEROUTE_RANDOM_CALLS)

TEST_P(Conformance, RandomRoutesOfUnusualRules) {
  for (uint64_t turn = 0; turn < (remote() ? 12 : 240) && !HasFailure(); ++turn) {
    Generator generate(turn);
    SCOPED_TRACE(turn);
    RunDecidable(generate.UnusualRoute(), generate.random());
  }
}

TEST_P(Conformance, LeastLoadedAroundEachTiling) {
  Generator generate(7);
  for (const int most : {kernels::kSpreadingThreads, kernels::kRoutesForOneSpreadingBlock,
                         kernels::kSpreadingThreads * kernels::kMostSpreadingTiles}) {
    for (const int64_t rows : {most / 4, most / 4 + 1}) {
      MapExperts op = generate.Placement(rows % 2 == 0 ? 64 : 1000);
      op.topk_ids = generate.Ids(rows, 4, op.logical_to_physical_map.rows());
      Run(op);
    }
  }
}

TEST_P(Conformance, LeastLoadedWithEveryExpertReplicated) {
  Generator generate(8);
  // Replicas for more than a warp's lanes, many on one rank, and the largest tables.
  for (const auto [experts, replicas, ranks] :
       {std::array{3, 100, 70}, {40, 9, 2}, {2048, 2, 1024}}) {
    Values slots(int64_t{experts} * replicas);
    std::iota(slots.begin(), slots.end(), 0);
    std::ranges::shuffle(slots, generate.random());
    Run(MapExperts{.topk_ids = generate.Ids(700, 3, experts),
                   .logical_to_physical_map = MatrixOf(replicas, slots, DType::kInt32),
                   .logical_replica_count = VectorOf(Values(experts, replicas), DType::kInt32),
                   .num_physical_experts = std::ssize(slots),
                   .replica_choice = ReplicaChoice::kLeastLoaded,
                   .ep_size = ranks});
  }
}

TEST_P(Conformance, RealModelsRouters) {
  Random random(1);
  for (const Model& model : Models()) {
    SCOPED_TRACE(model.name);
    for (const int64_t rows : {5, 200}) {
      Route op = RouteFor(model, rows, DType::kBfloat16, random);
      op.block_size = 64;
      RunDecidable(op, random);
    }
  }
}

TEST_P(Conformance, ExpertCountsAroundEachSelectionKernel) {
  Random random(2);
  for (const kernels::SelectTuning& tuning : kernels::kSelectTunings) {
    const int64_t most = tuning.per_lane > 0 ? 32 * tuning.per_lane : 4088;
    for (const int64_t experts : {most, most + 8}) {
      for (const auto& [groups, topk] : {std::pair(1, 8), {1, 32}, {1, 33}, {1, 70}, {8, 9}}) {
        const bool on_logits = tuning.ranking == kernels::SelectTuning::kOnLogits;
        if (groups > 1 && (on_logits || tuning.scoring == ScoringFunc::kSqrtSoftplus)) continue;
        SCOPED_TRACE(absl::StrCat("tuning ", &tuning - kernels::kSelectTunings.data(), ", ",
                                  experts, " experts, ", groups, " groups, top ", topk));
        Model model = {"",
                       {experts, topk, groups, (groups + 1) / 2,
                        tuning.specialised() ? tuning.scoring : ScoringFunc::kSigmoid},
                       !on_logits};
        model.config.renormalize = true;
        model.config.select_on_logits = on_logits;
        Route op = RouteFor(model, 7, DType::kFloat32, random);
        for (int64_t e = 0; e < experts; ++e) Set(op.logits, 1, e, 0);
        Set(op.logits, 2, 5, NAN);
        Set(op.logits, 3, 6, -INFINITY);
        if (!tuning.specialised()) op.live_rows = VectorOf({6}, DType::kInt32);
        RunDecidable(op, random);
        if (topk > 9 || remote()) continue;
        op.block_size = 4;  // The same kernel, fused with the grouping.
        op.record_load = !tuning.specialised();
        RunDecidable(op, random);
      }
    }
  }
}

// A warp of a large batch has several rows, which may each need something else.
TEST(LargeBatches, KeepEachRowsOwnRulesOnTheGpu) {
  SKIP_WITHOUT_GPUS(1);
  constexpr int64_t kRows = kernels::kLeastNarrowRows + 1;
  Random random(5);
  for (const kernels::SelectTuning& tuning : kernels::kSelectTunings) {
    if (!tuning.specialised()) continue;
    const bool on_logits = tuning.ranking == kernels::SelectTuning::kOnLogits;
    const int64_t most_groups = tuning.ranking == kernels::SelectTuning::kGrouped ? 8 : 1;
    for (const auto& [eighths, topk, dtype] :
         {std::tuple(8, 8, DType::kBfloat16), {6, 5, DType::kFloat32}, {5, 1, DType::kFloat16}}) {
      const int64_t experts = int64_t{4} * eighths * tuning.per_lane;
      const int64_t groups = std::min<int64_t>(most_groups, eighths);
      Model model = {"", {experts, topk, groups, (groups + 1) / 2, tuning.scoring}, !on_logits};
      model.config.renormalize = topk > 1;
      model.config.select_on_logits = on_logits;
      Route op = RouteFor(model, kRows, dtype, random);
      for (const double value : {0.0, 50.0, double{NAN}, double{INFINITY}, -double{INFINITY}}) {
        for (const int64_t count : {int64_t{1}, experts / 2, experts - 3, experts}) {
          const auto row = static_cast<int64_t>(random() % kRows);
          for (int64_t e = 0; e < count; ++e) Set(op.logits, row, experts - 1 - e, value);
        }
      }
      // With the fewest, whole groups are masked, and then too many experts.
      for (int64_t e = topk == 5 ? 5 : 0; most_groups > 1 && topk < 8 && e < experts; ++e)
        Set(op.bias, e * 37 % experts, 0, -INFINITY);
      if (topk < 8) op.live_rows = VectorOf({kRows - 6}, DType::kInt32);
      const Route expected = {.out = OrDie(Router::Local().Run(op))};
      Operator placed = CopiedTo(kGpu, op);
      ASSERT_OK(RunOn(Router::Local(), placed));
      EXPECT_EQ(FirstDifference(placed, expected), "")
          << "tuning " << &tuning - kernels::kSelectTunings.data() << ", top " << topk;
    }
  }
}

TEST_P(Conformance, RowCountsAroundEachRouteKernel) {
  Generator generate(3);
  for (const int64_t most : kernels::kRouteThresholds) {
    for (const int64_t rows : {most, most + 1}) {
      for (int variant = 0; variant < (remote() ? 1 : 4); ++variant) {
        SCOPED_TRACE(absl::StrCat(rows, " rows, variant ", variant));
        Route op = RouteFor(Models()[variant], rows, DType::kBfloat16, generate.random());
        op.block_size = 64;
        if (variant > 0) generate.AddStages(op);
        RunDecidable(op, generate.random());
      }
    }
  }
}

// Calls body(ids, experts) on both sides of each threshold.
void AroundEachGroupingKernel(bool remote,
                              const std::function<void(const Tensor&, int64_t)>& body) {
  Generator generate(4);
  for (const int64_t most : kernels::kGroupThresholds) {
    for (const int64_t rows : {most / 4, most / 4 + 1}) {
      // With more experts, fewer warps have room for their counts.
      for (const int64_t experts : {256, 2064, 4096}) {
        if (remote && experts != 256) continue;
        SCOPED_TRACE(absl::StrCat(rows, " rows of 4, ", experts, " experts"));
        body(generate.Ids(rows, 4, experts), experts);
      }
    }
  }
}

TEST_P(Conformance, AlignmentAroundEachGroupingKernel) {
  AroundEachGroupingKernel(remote(), [this](const Tensor& ids, int64_t experts) {
    Run(AlignBlockSize{.topk_ids = ids, .num_experts = experts, .block_size = 16});
  });
}

TEST_P(Conformance, PermutationAroundEachGroupingKernel) {
  AroundEachGroupingKernel(remote(), [this](const Tensor& ids, int64_t experts) {
    Run(Permute{.topk_ids = ids, .num_experts = experts, .block_size = 16});
  });
}

TEST_P(Conformance, DispatchLayoutAroundEachGroupingKernel) {
  AroundEachGroupingKernel(remote(), [this](const Tensor& ids, int64_t experts) {
    Run(DispatchLayout{ids, {}, experts, 16});
  });
}

TEST_P(Conformance, DispatchPlanAroundEachGroupingKernel) {
  Random random(4);
  AroundEachGroupingKernel(remote(), [&](const Tensor& ids, int64_t experts) {
    Run(DispatchPlan{
        ids, NormalMatrix(random, ids.rows(), 4, DType::kFloat32), {}, 8, experts / 8});
  });
}

TEST_P(Conformance, RowsLongerThanATile) {
  Generator generate(6);
  const Tensor ids = generate.Ids(3, kernels::kMaxTileRoutes + 9, 64);
  Run(AlignBlockSize{.topk_ids = ids, .num_experts = 64, .block_size = 16});
  Run(DispatchLayout{ids, {}, 64, 16});
}

TEST_P(Conformance, MoreRowsThanTheGpuHasWarps) {
  Generator generate(5);
  Route op = RouteFor({"", {24, 3, 4, 2, ScoringFunc::kSigmoid}, true}, 50000, DType::kFloat16,
                      generate.random());
  op.live_rows = VectorOf({49990}, DType::kInt32);
  op.block_size = 32;
  RunDecidable(op, generate.random());
}

}  // namespace
}  // namespace moeroute::test
