#include "kernels/route/route.h"

#include "kernels/align/align.h"
#include "kernels/balanced/cycle.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/gate/gate.h"
#include "kernels/group/stage.h"
#include "kernels/placement/stages.h"
#include "kernels/rows/rows.h"
#include "kernels/size_limits.h"
#include "kernels/topk/selection.h"

namespace moeroute::kernels {
namespace {

// Engines return the routed experts in one or two bytes each.
constexpr DTypes kReplayTypes = {DType::kInt32, DType::kUint32, DType::kInt64,
                                 DType::kUint8, DType::kInt16,  DType::kUint16};

// Each stage of a route, as the operator that it is.

Gate GateOf(const Route& op) { return {op.hidden_states, op.gate_weight, op.gate_bias}; }

int64_t TokensOf(const Route& op) {
  return (op.logits.given() ? op.logits : op.hidden_states).rows();
}

// What the engine supplies after a gate. For a valid config.
Tensor LogitsShape(const Route& op) {
  return Tensor::Matrix(DType::kFloat32, TokensOf(op),
                        op.config.num_experts + op.config.num_shared_logits);
}

int64_t RoutedIds(const Route& op) {
  return op.logical_to_physical_map.given() ? op.num_physical_experts : op.config.num_experts;
}

int64_t SharedColumns(const Route& op) {
  return op.config.num_shared_logits > 0 ? op.config.num_shared_logits : op.num_shared_experts;
}

// `computed` is LogitsShape().
Selection SelectionOf(const Route& op, const Tensor& computed) {
  return {op.logits.given() ? op.logits : computed, op.bias, op.config, IsGrouped(op.config)};
}

Balanced BalancedOf(const Route& op) {
  return {.num_experts = RoutedIds(op),
          .topk = op.config.topk,
          .ep_size = op.ep_size,
          .ep_rank = op.ep_rank,
          .topn_per_rank = op.topn_per_rank};
}

MapExperts MapOf(const Route& op) {
  return {.logical_to_physical_map = op.logical_to_physical_map,
          .logical_replica_count = op.logical_replica_count,
          .num_physical_experts = op.num_physical_experts,
          .replica_choice = op.replica_choice,
          .ep_size = op.ep_size};
}

AppendSharedExperts SharedOf(const Route& op) {
  return {.num_experts = RoutedIds(op),
          .num_shared_experts = SharedColumns(op),
          .shared_weight = op.shared_weight,
          .shared_per_rank = op.shared_per_rank,
          .ep_size = op.ep_size,
          .ep_rank = op.ep_rank};
}

// The groupings get the selection's ids from the engine, so here those are only a shape.
Tensor IdsShape(const Route& op) {
  return Tensor::Matrix(DType::kInt32, TokensOf(op), op.config.topk + SharedColumns(op));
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

bool Quantizes(const Route& op) { return op.group_size != Permute::kUnquantized; }

Quantize QuantizeOf(const Route& op) {
  return {op.hidden_states,
          op.group_size,
          op.power_of_two,
          op.transposed_scales,
          {op.out.rows, op.out.scales}};
}

Permute PermuteOf(const Route& op, int64_t experts) {
  return {.hidden_states = Quantizes(op) ? op.hidden_states : Tensor(),
          .topk_ids = IdsShape(op),
          .expert_map = op.expert_map,
          .num_experts = experts,
          .num_local_experts = op.num_local_experts,
          .block_size = op.block_size,
          .group_size = op.group_size,
          .power_of_two = op.power_of_two,
          .transposed_scales = op.transposed_scales,
          .skip_padding = op.skip_padding,
          .out = {op.out.rows, op.out.scales, op.out.row_of_route, op.out.expert_of_row,
                  op.out.expert_ends}};
}

bool CheckLogitsOrGate(const Route& op, Checker& check) {
  const int64_t width = LogitsShape(op).columns();
  const std::string_view shared = op.config.num_shared_logits > 0 ? " + num_shared_logits" : "";
  if (op.gate_weight.given()) {
    return check.Absent("logits", op.logits, "with gate_weight, which takes hidden_states") &&
           CheckGate(GateOf(op), check) &&
           check.That(op.gate_weight.rows() == width,
                      "gate_weight must have config.num_experts%s (%d) rows, got %d", shared, width,
                      op.gate_weight.rows());
  }
  return check.Logits("logits", op.logits) &&
         check.That(op.logits.columns() == width,
                    "logits must have config.num_experts%s (%d) columns, got %d", shared, width,
                    op.logits.columns());
}

bool CheckReplay(const Route& op, Checker& check) {
  const Tensor& ids = op.replay_ids;
  if (op.balanced) return check.Absent("replay_ids", ids, "with balanced");
  return !ids.given() || (check.Matrix("replay_ids", ids, kReplayTypes, "[tokens, topk]") &&
                          check.That(ids.rows() == TokensOf(op) && ids.columns() == op.config.topk,
                                     "replay_ids must have shape [%d, %d] (tokens, topk), got %s",
                                     TokensOf(op), op.config.topk, ids.ToString()));
}

bool CheckSelection(const Route& op, Checker& check) {
  // Before the config, since a torch op takes its expert count from the logits or the weight.
  if (!op.gate_weight.given()) {
    check.Absent("hidden_states", op.hidden_states, "without gate_weight");
    check.Absent("gate_bias", op.gate_bias, "without gate_weight");
  }
  if (!CheckRouterConfig(op.config, IsGrouped(op.config), "config.", check)) return false;
  const Tensor computed = LogitsShape(op);
  const Selection selection = SelectionOf(op, computed);
  if (!CheckLogitsOrGate(op, check) || !CheckBias(selection, kFloatTypes, check) ||
      !check.OptionalByExpert("expert_scale", op.expert_scale, kFloatTypes, computed.columns()) ||
      !CheckReplay(op, check) || !check.RowMasks(op.is_padding, op.live_rows, TokensOf(op))) {
    return false;
  }
  if (op.balanced) return true;
  check.That(op.expert_scale.given() || !op.config.needs_expert_scale,
             "expert_scale must be given with config.needs_expert_scale (it is the checkpoint's "
             "per_expert_scale, or its global_scale for every logit), got nothing");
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
                      op.num_physical_experts) &&
           check.That(op.replica_choice == ReplicaChoice::kHash,
                      "replica_choice must be hash without logical_to_physical_map, got %s",
                      NameOf(op.replica_choice));
  }
  return CheckReplicas(MapOf(op), check) &&
         check.That(map.rows() == op.config.num_experts,
                    "logical_to_physical_map must have config.num_experts (%d) rows, got %d",
                    op.config.num_experts, map.rows());
}

void ValidateLayout(const Route& op, int64_t experts, Checker& check) {
  const auto needs = [&](std::string_view name, bool set, std::string_view other, bool has_other) {
    check.That(!set || has_other, "%s must not be set without %s, got it set", name, other);
  };
  needs("group_size", Quantizes(op), "gate_weight and hidden_states", op.gate_weight.given());
  needs("power_of_two", op.power_of_two, "group_size", Quantizes(op));
  needs("transposed_scales", op.transposed_scales, "group_size", Quantizes(op));
  needs("num_local_experts", op.num_local_experts != 0, "permute", op.permute);
  needs("skip_padding", op.skip_padding, "permute", op.permute);
  if (op.permute) {
    check.That(!op.map_after, "map_after must be false with permute, got true");
    return Validate(PermuteOf(op, experts), check);
  }
  if (Quantizes(op)) Validate(QuantizeOf(op), check);
  if (op.block_size != 0) return Validate(AlignOf(op, experts), check);
  check.Absent("expert_map", op.expert_map, "without block_size");
}

}  // namespace

int64_t CountedIds(const Route& op) {
  return RoutedIds(op) + (op.shared_per_rank ? op.ep_size : 0);
}

void Validate(const Route& op, Checker& check) {
  check.Range("layer", op.layer, Route::kUncounted, kMaxLayers - 1);
  const AppendSharedExperts shared = SharedOf(op);
  check.That(op.num_shared_experts == 0 || op.config.num_shared_logits <= 0,
             "num_shared_experts must be 0 with config.num_shared_logits, got %d",
             op.num_shared_experts);
  if (!CheckSelection(op, check) || !CheckMapping(op, check) ||
      (op.balanced && !CheckCycle(BalancedOf(op), check)) || !CheckShared(shared, check)) {
    return;
  }
  DeclareRoutes(TokensOf(op), IdsShape(op).columns(), op.ids_dtype, check);
  if (op.record_load) check.Output("out.load", Tensor::Vector(DType::kInt32, shared.num_experts));
  const int64_t experts = ExpertsWithShared(shared);
  if (op.dispatch_layout) Validate(LayoutOf(op, experts), check);
  if (op.dispatch_plan && check.Range("ep_size", op.ep_size, 1, kMaxExperts)) {
    ValidatePlan(PlanOf(op, experts), "out.dispatch_weights", check);
  }
  ValidateLayout(op, experts, check);
}

void Lower(const Route& op, Pipeline& pipeline) {
  if (op.gate_weight.given() && !op.balanced) Lower(GateOf(op), pipeline);
  SelectArgs& select = AddSelect(pipeline, op.out.weights, op.out.ids, op.is_padding, op.live_rows);
  const AppendSharedExperts shared = SharedOf(op);
  LowerShared(shared, select);
  if (op.balanced) {
    // The cycle may be over more experts than the logits and the bias have, so it gets neither.
    LowerCycle(BalancedOf(op), select);
  } else {
    LowerSelection(SelectionOf(op, LogitsShape(op)), select);
    if (op.config.hash_routing) LowerHashTable(op.input_ids, op.tid2eid, select);
    select.expert_scale = FloatsOf(op.expert_scale);
    select.replay_ids = IntegersOf(op.replay_ids);
    if (op.logical_to_physical_map.given()) LowerReplicas(MapOf(op), pipeline);
  }

  const int64_t experts = ExpertsWithShared(shared);
  if (op.record_load) {
    GroupArgs& load = AddGroup(pipeline, IdsShape(op), {}, shared.num_experts);
    load.counts = op.out.load.as<int32_t>();
    if (op.shared_per_rank) {
      load.experts = Narrow(experts);
      load.bucketing = Bucketing::kRoutedExpert;
      load.ranks = Partition(experts, op.ep_size);
    }
  }
  if (op.dispatch_layout) Lower(LayoutOf(op, experts), pipeline);
  if (op.dispatch_plan) Lower(PlanOf(op, experts), pipeline);
  if (op.permute) return Lower(PermuteOf(op, experts), pipeline);
  if (op.block_size != 0) Lower(AlignOf(op, experts), pipeline);
  if (Quantizes(op)) Lower(QuantizeOf(op), pipeline);
}

}  // namespace moeroute::kernels
