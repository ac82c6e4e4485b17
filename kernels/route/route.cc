#include "kernels/route/route.h"

#include "kernels/align/align.h"
#include "kernels/balanced/cycle.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/gate/gate.h"
#include "kernels/placement/stages.h"
#include "kernels/size_limits.h"
#include "kernels/topk/selection.h"

namespace moeroute::kernels {
namespace {

// Each stage of a route, as the operator that it is.

Gate GateOf(const Route& op) { return {op.hidden_states, op.gate_weight, op.gate_bias}; }

int64_t TokensOf(const Route& op) {
  return (op.logits.given() ? op.logits : op.hidden_states).rows();
}

// What the engine supplies after a gate.
Tensor LogitsShape(const Route& op) {
  return Tensor::Matrix(DType::kFloat32, TokensOf(op), op.config.num_experts);
}

// `computed` is LogitsShape().
Selection SelectionOf(const Route& op, const Tensor& computed) {
  return {op.logits.given() ? op.logits : computed, op.bias, op.config,
          /*grouped=*/op.config.num_expert_group > 1};
}

Balanced BalancedOf(const Route& op) {
  return {.num_experts = op.config.num_experts,
          .topk = op.config.topk,
          .ep_size = op.ep_size,
          .ep_rank = op.ep_rank,
          .topn_per_rank = op.topn_per_rank};
}

MapExperts MapOf(const Route& op) {
  return {.logical_to_physical_map = op.logical_to_physical_map,
          .logical_replica_count = op.logical_replica_count,
          .num_physical_experts = op.num_physical_experts};
}

AppendSharedExperts SharedOf(const Route& op) {
  const bool mapped = op.logical_to_physical_map.given();
  return {.num_experts = mapped ? op.num_physical_experts : op.config.num_experts,
          .num_shared_experts = op.num_shared_experts,
          .shared_weight = op.shared_weight,
          .shared_per_rank = op.shared_per_rank,
          .ep_size = op.ep_size,
          .ep_rank = op.ep_rank};
}

// The groupings get the selection's ids from the engine, so here those are only a shape.
Tensor IdsShape(const Route& op) {
  return Tensor::Matrix(DType::kInt32, TokensOf(op), op.config.topk + op.num_shared_experts);
}

DispatchLayout LayoutOf(const Route& op, int64_t experts) {
  return {.topk_ids = IdsShape(op),
          .num_experts = experts,
          .ep_size = op.ep_size,
          .out = {op.out.num_tokens_per_rank, op.out.num_tokens_per_rdma_rank,
                  op.out.num_tokens_per_expert, op.out.is_token_in_rank}};
}

DispatchPlan PlanOf(const Route& op, int64_t experts) {
  const Tensor ids = IdsShape(op);
  return {.topk_ids = ids,
          .topk_weights =
              Tensor::Matrix(DType::kFloat32, ids.rows(), ids.columns(), op.out.weights.data),
          .ffn_size = op.ep_size,
          .expert_per_rank = CeilDiv(experts, op.ep_size),
          .out = {op.out.counts, op.out.routed_per_rank, op.out.segment_start, op.out.expand_idx,
                  op.out.dispatch_weights}};
}

AlignBlockSize AlignOf(const Route& op, int64_t experts) {
  return {.topk_ids = IdsShape(op),
          .expert_map = op.expert_map,
          .num_experts = experts,
          .block_size = op.block_size,
          .map_after = op.map_after,
          .out = {op.out.sorted_token_ids, op.out.experts_ids, op.out.num_tokens_post_pad}};
}

bool CheckLogitsOrGate(const Route& op, Checker& check) {
  const int64_t experts = op.config.num_experts;
  if (op.gate_weight.given()) {
    return check.Absent("logits", op.logits, "with gate_weight, which takes hidden_states") &&
           CheckGate(GateOf(op), check) &&
           check.That(op.gate_weight.rows() == experts,
                      "gate_weight must have config.num_experts (%d) rows, got %d", experts,
                      op.gate_weight.rows());
  }
  return check.Logits("logits", op.logits) &&
         check.That(op.logits.columns() == experts,
                    "logits must have config.num_experts (%d) columns, got %d", experts,
                    op.logits.columns());
}

bool CheckSelection(const Route& op, Checker& check) {
  // Before the config, since a torch op takes its expert count from the logits or the weight.
  if (!op.gate_weight.given()) {
    check.Absent("hidden_states", op.hidden_states, "without gate_weight");
    check.Absent("gate_bias", op.gate_bias, "without gate_weight");
  }
  const Tensor computed = LogitsShape(op);
  const Selection selection = SelectionOf(op, computed);
  if (!CheckRouterConfig(op.config, selection.grouped, "config.", check) ||
      !CheckLogitsOrGate(op, check) || !CheckBias(selection, kFloatTypes, check) ||
      !check.RowMasks(op.is_padding, op.live_rows, TokensOf(op))) {
    return false;
  }
  if (op.balanced) return CheckCycle(BalancedOf(op), check);
  check.That(op.topn_per_rank == 0, "topn_per_rank must be 0 without balanced, got %d",
             op.topn_per_rank);
  if (op.config.hash_routing) return CheckHashTable(selection, op.input_ids, op.tid2eid, check);
  return check.Absent("input_ids", op.input_ids, "without config.hash_routing") &&
         check.Absent("tid2eid", op.tid2eid, "without config.hash_routing");
}

bool CheckMapping(const Route& op, Checker& check) {
  const Tensor& map = op.logical_to_physical_map;
  if (!map.given()) {
    return check.Absent("logical_replica_count", op.logical_replica_count,
                        "without logical_to_physical_map") &&
           check.That(op.num_physical_experts == 0,
                      "num_physical_experts must be 0 without logical_to_physical_map, got %d",
                      op.num_physical_experts);
  }
  return CheckReplicas(MapOf(op), check) &&
         check.That(map.rows() == op.config.num_experts,
                    "logical_to_physical_map must have config.num_experts (%d) rows, got %d",
                    op.config.num_experts, map.rows());
}

}  // namespace

void Validate(const Route& op, Checker& check) {
  check.Range("layer", op.layer, Route::kUncounted, kMaxLayers - 1);
  const AppendSharedExperts shared = SharedOf(op);
  if (!CheckSelection(op, check) || !CheckMapping(op, check) || !CheckShared(shared, check)) return;
  DeclareRoutes(TokensOf(op), IdsShape(op).columns(), op.ids_dtype, check);
  if (op.record_load) check.Output("out.load", Tensor::Vector(DType::kInt32, shared.num_experts));
  const int64_t experts = ExpertsWithShared(shared);
  if (op.dispatch_layout) Validate(LayoutOf(op, experts), check);
  if (op.dispatch_plan && check.Range("ep_size", op.ep_size, 1, kMaxExperts)) {
    ValidatePlan(PlanOf(op, experts), "out.dispatch_weights", check);
  }
  if (op.block_size != 0) {
    Validate(AlignOf(op, experts), check);
  } else {
    check.Absent("expert_map", op.expert_map, "without block_size");
  }
}

void Lower(const Route& op, Pipeline& pipeline) {
  if (op.gate_weight.given() && !op.balanced) Lower(GateOf(op), pipeline);
  SelectArgs& select = AddSelect(pipeline, op.out.weights, op.out.ids, op.is_padding, op.live_rows);
  LowerSelection(SelectionOf(op, LogitsShape(op)), select);
  if (op.config.hash_routing) LowerHashTable(op.input_ids, op.tid2eid, select);
  if (op.balanced) LowerCycle(BalancedOf(op), select);
  if (op.logical_to_physical_map.given()) LowerReplicas(MapOf(op), select);
  const AppendSharedExperts shared = SharedOf(op);
  LowerShared(shared, select);

  const int64_t experts = ExpertsWithShared(shared);
  if (op.record_load) {
    GroupArgs& load = AddGroup(pipeline, IdsShape(op), {}, shared.num_experts);
    load.counts = op.out.load.as<int32_t>();
    if (op.shared_per_rank) {
      load.experts = Narrow(experts);
      load.bucketing = Bucketing::kRoutedExpert;
      load.width = Divisor(experts / op.ep_size);
    }
  }
  if (op.dispatch_layout) Lower(LayoutOf(op, experts), pipeline);
  if (op.dispatch_plan) Lower(PlanOf(op, experts), pipeline);
  if (op.block_size != 0) Lower(AlignOf(op, experts), pipeline);
}

}  // namespace moeroute::kernels
