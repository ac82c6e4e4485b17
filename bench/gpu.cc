#include <absl/strings/str_cat.h>

#include <cmath>
#include <functional>
#include <numeric>

#include "bench/gpu_timer.h"
#include "bench/report.h"
#include "tests/reference/values.h"

namespace moeroute::bench {
namespace {

using test::Model;
using test::Operator;
using Maker = std::function<Operator(int64_t tokens)>;
using Sizes = std::vector<int64_t>;

Sizes MainSizes() { return {1, 16, 128, 1024, 4096, 16384}; }

void StartTable(Report& report, const std::string& title, const Sizes& sizes = MainSizes()) {
  std::vector<std::string> columns;
  for (const int64_t tokens : sizes) columns.push_back(absl::StrCat(tokens));
  report.Table(title, "Microseconds a call, by tokens", columns);
}

void AddRow(Report& report, const std::string& name, const Maker& make,
            Inputs inputs = Inputs::kWarm, const Sizes& sizes = MainSizes()) {
  std::vector<double> times;
  for (const int64_t tokens : sizes) times.push_back(TimeOnGpu(make(tokens), inputs));
  report.Row(name, times);
}

test::Values ValuesUpTo(int64_t count) {
  test::Values values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

Route RouteOf(const Model& model, int64_t tokens, int64_t block_size) {
  test::Random random(2);
  Route op = test::RouteFor(model, 0, DType::kBfloat16, random);
  op.logits = NormalLogits(tokens, model.config.num_experts);
  op.block_size = block_size;
  return op;
}

// With `skewed`, a bias sends every token to the same eight experts.
Route Deepseek(int64_t tokens, bool skewed = false) {
  Route op = RouteOf(test::Models()[0], tokens, 64);
  for (int e = 0; skewed && e < 8; ++e) test::Set(op.bias, e, 0, 10);
  return op;
}

Route::Outputs Chosen(const Route& op) { return test::OrDie(Router::Local().Run(op)); }

std::vector<std::pair<std::string, Maker>> MainOperators(bool skewed) {
  return {{"grouped_topk",
           [=](int64_t tokens) {
             const Route op = Deepseek(tokens, skewed);
             return GroupedTopk{op.logits, op.bias, {},   {},  8,
                                4,         8,       true, 2.5, ScoringFunc::kSigmoid};
           }},
          {"topk_sigmoid",
           [=](int64_t tokens) {
             const Route op = Deepseek(tokens, skewed);
             return TopkSigmoid{
                 .gating_output = op.logits, .bias = op.bias, .topk = 8, .renormalize = true};
           }},
          {"topk_softmax",
           [=](int64_t tokens) {
             return TopkSoftmax{.gating_output = NormalLogits(tokens, 128),
                                .bias = skewed ? test::VectorOf(ValuesUpTo(128)) : Tensor(),
                                .topk = 8,
                                .renormalize = true};
           }},
          {"align_block_size",
           [=](int64_t tokens) {
             return AlignBlockSize{.topk_ids = Chosen(Deepseek(tokens, skewed)).ids,
                                   .num_experts = 256,
                                   .block_size = 64};
           }},
          {"route", [=](int64_t tokens) { return Deepseek(tokens, skewed); }}};
}

Route TopSixWithPlan(int64_t tokens) {
  Route op = RouteOf(test::Models()[3], tokens, 0);
  op.ep_size = 8;
  op.dispatch_plan = true;
  return op;
}

void Stages(Report& report) {
  const Sizes sizes = {1, 16, 128, 2048, 16384};
  StartTable(report, "GPU: the other stages, on DeepSeek-V4-Flash's shape with 8 ranks", sizes);
  const auto add = [&](const std::string& name, const Maker& make) {
    AddRow(report, name, make, Inputs::kWarm, sizes);
  };
  const auto ids = [](int64_t tokens) { return Chosen(TopSixWithPlan(tokens)).ids; };
  const auto weights = [](int64_t tokens) { return Chosen(TopSixWithPlan(tokens)).weights; };
  add("balanced", [](int64_t tokens) { return Balanced{{}, tokens, 256, 6, 8}; });
  add("topk_hash", [&](int64_t tokens) {
    return TopkHash{NormalLogits(tokens, 256),
                    test::VectorOf(ValuesUpTo(tokens), DType::kInt64),
                    ids(tokens),
                    {},
                    {},
                    true};
  });
  add("map_experts", [&](int64_t tokens) {
    return MapExperts{ids(tokens),
                      test::MatrixOf(2, ValuesUpTo(512), DType::kInt32),
                      test::VectorOf(test::Values(256, 2), DType::kInt32),
                      {},
                      {},
                      512};
  });
  add("append_shared_experts", [&](int64_t tokens) {
    return AppendSharedExperts{weights(tokens), ids(tokens), {}, {}, 256};
  });
  add("dispatch_layout", [&](int64_t tokens) { return DispatchLayout{ids(tokens), {}, 256, 8}; });
  add("dispatch_plan",
      [&](int64_t tokens) { return DispatchPlan{ids(tokens), weights(tokens), {}, 8, 32}; });
  add("route with dispatch_plan", TopSixWithPlan);
}

}  // namespace

void GpuKernels(Report& report) {
  Sizes with_largest = MainSizes();
  with_largest.push_back(163840);
  StartTable(report, "GPU: warm inputs", with_largest);
  for (const auto& [name, make] : MainOperators(false))
    AddRow(report, name, make, Inputs::kWarm, with_largest);
  StartTable(report, "GPU: rotating inputs");
  for (const auto& [name, make] : MainOperators(false))
    AddRow(report, name, make, Inputs::kRotating);
  StartTable(report, "GPU: every token to the same experts");
  for (const auto& [name, make] : MainOperators(true)) AddRow(report, name, make);
  Stages(report);
}

void GpuModels(Report& report) {
  for (const auto& [title, block_size, inputs] :
       {std::tuple("GPU: each model's top-k, warm", 0, Inputs::kWarm),
        {"GPU: each model's top-k and alignment, warm", 64, Inputs::kWarm},
        {"GPU: each model's top-k and alignment, rotating", 64, Inputs::kRotating}}) {
    StartTable(report, title);
    for (const Model& model : test::Models()) {
      AddRow(
          report,
          absl::StrCat(model.name, " (", model.config.num_experts, ", top-", model.config.topk,
                       ")"),
          [&](int64_t tokens) { return RouteOf(model, tokens, block_size); }, inputs);
    }
  }
}

void GpuShapes(Report& report) {
  const Sizes between = {4, 8, 32, 64, 129, 256, 512, 2048, 8192, 32768};
  StartTable(report, "GPU: sizes between the main ones", between);
  for (const auto& [name, make] : MainOperators(false))
    AddRow(report, name, make, Inputs::kWarm, between);
  StartTable(report, "GPU: top-k on unusual shapes and values");
  for (const auto& [experts, topk, groups] : {std::tuple(255, 8, 1),
                                              {257, 8, 1},
                                              {192, 8, 6},
                                              {256, 32, 1},
                                              {256, 33, 1},
                                              {1024, 8, 1},
                                              {1025, 8, 1},
                                              {4096, 8, 1}}) {
    const Model model = {
        "", {experts, topk, groups, (groups + 1) / 2, ScoringFunc::kSigmoid}, true};
    AddRow(report, absl::StrCat(experts, " experts, top-", topk, ", groups: ", groups),
           [&](int64_t tokens) { return RouteOf(model, tokens, 0); });
  }
  AddRow(report, "DeepSeek-V3, a NaN in every row", [](int64_t tokens) {
    Route op = RouteOf(test::Models()[0], tokens, 0);
    op.logits = std::get<Route>(test::CopiedTo(Device::Cpu(), op)).logits;
    for (int64_t row = 0; row < tokens; ++row) test::Set(op.logits, row, 0, NAN);
    return op;
  });
  StartTable(report, "GPU: DeepSeek-V3's route to 288 slots on 32 ranks, by replica_choice");
  const Rebalance::Outputs placement = test::OrDie(Router::Local().Run(Rebalance{
      .load = test::MatrixOf(256, ValuesUpTo(256)), .num_physical_experts = 288, .ep_size = 32}));
  for (const ReplicaChoice choice : {ReplicaChoice::kHash, ReplicaChoice::kLeastLoaded}) {
    AddRow(report, kernels::NameOf(choice), [&](int64_t tokens) {
      Route op = Deepseek(tokens);
      op.logical_to_physical_map = placement.logical_to_physical_map;
      op.logical_replica_count =
          test::VectorOf(test::ValuesOf(placement.logical_replica_count), DType::kInt32);
      op.num_physical_experts = 288;
      op.ep_size = 32;
      op.replica_choice = choice;
      return op;
    });
  }
  StartTable(report, "GPU: top-k under the unusual rules");
  for (const auto& [type, experts] :
       {std::pair("kolibri1", 384), {"phimoe", 16}, {"inkling", 258}}) {
    const RouterConfig config =
        test::OrDie(RouterConfig::FromJson(absl::StrCat(R"({"model_type": ")", type, R"("})")));
    AddRow(report, type, [&](int64_t tokens) {
      Route op = {.config = config, .logits = NormalLogits(tokens, experts)};
      if (config.rule != Rule::kSparseMixer)
        op.bias = test::VectorOf(test::Values(config.num_experts));
      return op;
    });
  }
}

}  // namespace moeroute::bench
