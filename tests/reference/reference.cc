#include "tests/reference/reference.h"

#include <absl/log/check.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "kernels/engine/backend.h"
#include "tests/reference/choose.h"
#include "tests/reference/placement.h"
#include "tests/reference/rows.h"
#include "tests/reference/stages.h"

namespace moeroute::test {
namespace {

using Chooser = std::function<Choice(int64_t row)>;

Routes Collect(int64_t rows, int64_t topk, const Tensor& is_padding, const Tensor& live_rows,
               const Chooser& choose, Expected& expected) {
  Routes routes = {.columns = topk};
  for (int64_t row = 0; row < rows; ++row) {
    const bool live = !live_rows.given() || static_cast<double>(row) < At(live_rows, 0);
    const bool padding = is_padding.given() && At(is_padding, row) != 0;
    const Choice choice = live ? choose(row) : Choice();
    if (choice.ambiguous) expected.ambiguous_rows.push_back(row);
    for (int64_t slot = 0; slot < topk; ++slot) {
      routes.ids.push_back(live && !padding ? choice.ids[slot] : -1);
      routes.weights.push_back(live ? choice.weights[slot] : 0);
    }
    if (std::ssize(choice.weights) > topk)
      routes.shared_weights[row].assign(choice.weights.begin() + topk, choice.weights.end());
    routes.live.push_back(live);
    routes.padding.push_back(padding);
  }
  return routes;
}

Routes Given(const Tensor& ids, const Tensor& weights, const Tensor& is_padding,
             const Tensor& live_rows, Expected& expected) {
  const auto read = [&](int64_t row) {
    Choice choice;
    for (int64_t slot = 0; slot < ids.columns(); ++slot) {
      choice.ids.push_back(static_cast<int64_t>(At(ids, row, slot)));
      choice.weights.push_back(weights.given() ? static_cast<float>(At(weights, row, slot)) : 0);
    }
    return choice;
  };
  return Collect(ids.rows(), ids.columns(), is_padding, live_rows, read, expected);
}

Chooser Cycling(const Balanced& op) {
  const int64_t experts = op.num_experts;
  const std::vector<int64_t> starts = RankStarts(experts, op.ep_size);
  std::vector<int64_t> cycle;
  for (int64_t id = 0; op.topn_per_rank == 0 && id < experts; ++id)
    cycle.push_back((id + starts[op.ep_rank]) % experts);
  for (int64_t rank = op.ep_rank; rank < op.ep_rank + op.ep_size; ++rank) {
    for (int64_t i = 0; i < op.topn_per_rank; ++i) cycle.push_back(starts[rank % op.ep_size] + i);
  }
  std::mt19937 generator(1024);
  for (int64_t i = 0; op.topn_per_rank == 0 && i < experts - 1; ++i) {
    std::swap(cycle[i], cycle[i + generator() % (experts - i)]);
  }
  return [=](int64_t row) {
    Choice choice = {.weights = std::vector<float>(op.topk, 1.0F / static_cast<float>(op.topk))};
    for (int64_t i = row * op.topk; i < (row + 1) * op.topk; ++i) {
      choice.ids.push_back(cycle[i % cycle.size()]);
    }
    return choice;
  };
}

// Hashed, or replayed.
Choice Listed(const Route& op, const Rules& rules, int64_t row) {
  const Tensor& table = op.replay_ids.given() ? op.replay_ids : op.tid2eid;
  const auto token = op.replay_ids.given() ? row : static_cast<int64_t>(At(op.input_ids, row));
  const bool padding = op.is_padding.given() && At(op.is_padding, row) != 0;
  std::vector<int64_t> ids(op.config.topk, -1);
  for (int64_t slot = 0; slot < op.config.topk; ++slot) {
    if (padding || token < 0 || token >= table.rows()) break;
    const auto id = static_cast<int64_t>(At(table, token, slot));
    if (id >= 0 && id < op.config.num_experts) ids[slot] = id;
  }
  return WeighGiven(rules, op.logits, row, ids);
}

Routes Select(const Route& op, bool grouped, DType rounding, Expected& expected) {
  const Rules rules = {op.config, grouped, rounding, op.expert_scale};
  Chooser choose = [&](int64_t row) {
    return op.config.hash_routing || op.replay_ids.given()
               ? Listed(op, rules, row)
               : ChooseRanked(rules, op.logits, row, op.bias);
  };
  if (op.balanced) {
    choose = Cycling({.num_experts = op.logical_to_physical_map.given() ? op.num_physical_experts
                                                                        : op.config.num_experts,
                      .topk = op.config.topk,
                      .ep_size = op.ep_size,
                      .ep_rank = op.ep_rank,
                      .topn_per_rank = op.topn_per_rank});
  }
  return Collect(op.logits.rows(), op.config.topk, op.is_padding, op.live_rows, choose, expected);
}

void AddRoutes(const Routes& routes, Expected& expected) {
  expected.results["weights"] = routes.weights;
  expected.results["ids"].assign(routes.ids.begin(), routes.ids.end());
}

template <class Op>
Route AsRoute(const Op& op, const Tensor& logits, int64_t topk, ScoringFunc scoring) {
  return {.config = {.num_experts = logits.columns(),
                     .topk = topk,
                     .scoring_func = scoring,
                     .renormalize = op.renormalize,
                     .routed_scaling_factor = op.routed_scaling_factor},
          .logits = logits,
          .is_padding = op.is_padding,
          .live_rows = op.live_rows};
}

void Compute(const GroupedTopk& op, Expected& expected) {
  Route route = AsRoute(op, op.scores, op.topk, op.scoring_func);
  route.bias = op.bias;
  route.config.num_expert_group = op.num_expert_group;
  route.config.topk_group = op.topk_group;
  route.config.group_score = op.group_score;
  const DType rounding = op.precision == Precision::kInput ? op.scores.dtype : DType::kFloat32;
  AddRoutes(Select(route, true, rounding, expected), expected);
}

template <ScoringFunc kScoring>
void Compute(const FlatTopk<kScoring>& op, Expected& expected) {
  Route route = AsRoute(op, op.gating_output, op.topk, kScoring);
  route.bias = op.bias;
  route.config.select_on_logits = op.select_on_logits;
  AddRoutes(Select(route, false, DType::kFloat32, expected), expected);
  Values& indices = expected.results["token_expert_indices"];
  const int64_t rows = op.gating_output.rows();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t slot = 0; slot < op.topk; ++slot) {
      indices.push_back(static_cast<double>(slot * rows + row));
    }
  }
}

void Compute(const TopkHash& op, Expected& expected) {
  Route route = AsRoute(op, op.gating_output, op.tid2eid.columns(), ScoringFunc::kSqrtSoftplus);
  route.config.hash_routing = true;
  route.input_ids = op.input_ids;
  route.tid2eid = op.tid2eid;
  AddRoutes(Select(route, false, DType::kFloat32, expected), expected);
}

void Compute(const Balanced& op, Expected& expected) {
  AddRoutes(Collect(op.num_tokens, op.topk, {}, op.live_rows, Cycling(op), expected), expected);
}

void Compute(const MapExperts& op, Expected& expected) {
  Routes routes = Given(op.topk_ids, {}, op.is_padding, op.live_rows, expected);
  MapToPhysical(op, routes);
  expected.results["ids"].assign(routes.ids.begin(), routes.ids.end());
  expected.results["load"] = CountByExpert(routes, op.num_physical_experts);
}

void Compute(const AppendSharedExperts& op, Expected& expected) {
  Routes routes = Given(op.topk_ids, op.topk_weights, op.is_padding, op.live_rows, expected);
  AppendShared(op, routes);
  AddRoutes(routes, expected);
}

void Compute(const DispatchLayout& op, Expected& expected) {
  AddLayout(Given(op.topk_ids, {}, {}, op.live_rows, expected), op.num_experts, op.ep_size,
            expected.results);
}

void Compute(const DispatchPlan& op, Expected& expected) {
  AddPlan(Given(op.topk_ids, op.topk_weights, {}, op.live_rows, expected), op.ffn_size,
          op.expert_per_rank, "weights", expected.results);
}

void Compute(const AlignBlockSize& op, Expected& expected) {
  AddAlignment(Given(op.topk_ids, {}, {}, op.live_rows, expected), op, expected.results);
}

void Compute(const Gate& op, Expected& expected) {
  Values& logits = expected.results["logits"];
  const Values states = ValuesOf(op.hidden_states);
  const Values weights = ValuesOf(op.gate_weight);
  const int64_t hidden = op.gate_weight.columns();
  for (auto row = states.begin(); row != states.end(); row += hidden) {
    for (int64_t e = 0; e < op.gate_weight.rows(); ++e) {
      const double bias = op.gate_bias.given() ? At(op.gate_bias, e) : 0;
      logits.push_back(std::inner_product(row, row + hidden, weights.begin() + e * hidden, bias));
    }
  }
}

void Compute(const Quantize& op, Expected& expected) { AddQuantized(op, expected.results); }

void Compute(const Permute& op, Expected& expected) {
  AddPermuted(Given(op.topk_ids, {}, {}, op.live_rows, expected), op, expected.results);
}

void Compute(const Combine& op, Expected& expected) { AddCombined(op, expected.results); }

void Compute(const Route& op, Expected& expected) {
  Results& results = expected.results;
  const bool grouped = op.config.num_expert_group > 1 && op.config.rule != Rule::kEachGroup;
  Routes routes = Select(op, grouped, DType::kFloat32, expected);
  int64_t experts = op.config.num_experts;
  if (op.logical_to_physical_map.given()) {
    experts = op.num_physical_experts;
    const MapExperts mapping = {.logical_to_physical_map = op.logical_to_physical_map,
                                .logical_replica_count = op.logical_replica_count,
                                .num_physical_experts = experts,
                                .replica_choice = op.replica_choice,
                                .ep_size = op.ep_size};
    if (!op.balanced) MapToPhysical(mapping, routes);
  }
  if (op.record_load) results["load"] = CountByExpert(routes, experts);
  experts = AppendShared({.num_experts = experts,
                          .num_shared_experts = op.num_shared_experts + op.config.num_shared_logits,
                          .shared_weight = op.shared_weight,
                          .shared_per_rank = op.shared_per_rank,
                          .ep_size = op.ep_size,
                          .ep_rank = op.ep_rank},
                         routes);
  AddRoutes(routes, expected);
  if (op.dispatch_layout) AddLayout(routes, experts, op.ep_size, results);
  if (op.dispatch_plan) {
    AddPlan(routes, op.ep_size, (experts + op.ep_size - 1) / op.ep_size, "dispatch_weights",
            results);
  }
  if (op.permute) {
    return AddPermuted(routes,
                       {.expert_map = op.expert_map,
                        .num_experts = experts,
                        .num_local_experts = op.num_local_experts,
                        .block_size = op.block_size},
                       results);
  }
  if (op.block_size == 0) return;
  AddAlignment(routes,
               {.expert_map = op.expert_map,
                .num_experts = experts,
                .block_size = op.block_size,
                .map_after = op.map_after,
                .out = {op.out.sorted_token_ids, op.out.experts_ids}},
               results);
}

void Compute(const Rebalance& op, Expected& expected) {
  kernels::Operator planned = op;
  std::get<Rebalance>(planned).out = {};
  CHECK_OK(kernels::Run(planned, {}));
  expected.results = Describe(op, std::get<Rebalance>(planned).out.physical_to_logical_map);
}

}  // namespace

Expected Reference(const kernels::Operator& op) {
  Expected expected;
  std::visit([&](const auto& call) { Compute(call, expected); }, op);
  return expected;
}

}  // namespace moeroute::test
