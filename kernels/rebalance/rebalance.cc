#include "kernels/rebalance/rebalance.h"

#include "kernels/checker.h"
#include "kernels/fields.h"
#include "kernels/pipeline.h"
#include "kernels/rebalance/planner.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

constexpr DTypes kLoadTypes = {DType::kFloat32, DType::kFloat16, DType::kBfloat16,
                               DType::kInt32,   DType::kUint32,  DType::kInt64};

bool CheckSizes(const Rebalance& op, Checker& check) {
  const int64_t layers = op.load.rows();
  const int64_t experts = op.load.columns();
  const int64_t slots = op.num_physical_experts;
  return check.Range("load's row count", layers, 0, kMaxLayers) &&
         check.Range("load's column count", experts, 1, kMaxExperts) &&
         check.That(slots >= experts && slots <= kMaxExperts,
                    "num_physical_experts must be between the expert count (%d) and %d, got %d",
                    experts, kMaxExperts, slots) &&
         check.That(layers * slots <= kMaxRebalancedSlots,
                    "layers times num_physical_experts must be at most %d, got %d times %d",
                    kMaxRebalancedSlots, layers, slots) &&
         check.That(op.ep_size >= 1 && slots % op.ep_size == 0,
                    "ep_size must be a positive divisor of num_physical_experts (%d), got %d",
                    slots, op.ep_size);
}

bool CheckNodes(const Rebalance& op, Checker& check) {
  const int64_t nodes = op.num_nodes;
  return check.Range("num_expert_group", op.num_expert_group, 1, kMaxGroups) &&
         check.Divides("num_expert_group", op.num_expert_group, op.load.columns()) &&
         check.That(nodes >= 1 && op.ep_size % nodes == 0 && op.num_expert_group % nodes == 0,
                    "num_nodes must be a positive divisor of ep_size (%d) and of num_expert_group "
                    "(%d), got %d",
                    op.ep_size, op.num_expert_group, nodes);
}

bool CheckCurrent(const Rebalance& op, Checker& check) {
  const Tensor& current = op.current;
  if (!check.That(op.max_moves >= -1, "max_moves must be at least 0, or -1 for no limit, got %d",
                  op.max_moves))
    return false;
  if (!current.given()) {
    return check.That(op.max_moves == -1, "max_moves must not be given without current, got %d",
                      op.max_moves);
  }
  return check.Matrix("current", current, kIdTypes, "[layers, slots]") &&
         check.That(current.rows() == op.load.rows(),
                    "current must have a row for each of load's layers (%d), got %d",
                    op.load.rows(), current.rows()) &&
         check.Range("current's column count", current.columns(), 1, kMaxExperts);
}

struct RebalanceStage final : Stage {
  absl::Status RunOnCpu(Execution& /*run*/) const override { return RebalanceOnCpu(op); }
  bool HasKernel() const override { return false; }

  Rebalance op;
};

}  // namespace

void ListFields(Rebalance& op, FieldList& fields) {
  fields.Input("load", op.load);
  fields.Input("current", op.current);
  fields.Parameter("num_physical_experts", op.num_physical_experts);
  fields.Parameter("ep_size", op.ep_size);
  fields.Parameter("max_moves", op.max_moves);
  fields.Parameter("num_nodes", op.num_nodes);
  fields.Parameter("num_expert_group", op.num_expert_group);
  fields.Output("out.physical_to_logical_map", op.out.physical_to_logical_map);
  fields.Output("out.logical_to_physical_map", op.out.logical_to_physical_map);
  fields.Output("out.logical_replica_count", op.out.logical_replica_count);
  fields.Output("out.balance", op.out.balance);
  fields.Output("out.moves", op.out.moves);
}

void Validate(const Rebalance& op, Checker& check) {
  if (!check.Matrix("load", op.load, kLoadTypes, "[layers, experts]") || !CheckSizes(op, check) ||
      !CheckNodes(op, check) || !CheckCurrent(op, check))
    return;
  const int64_t layers = op.load.rows();
  const int64_t experts = op.load.columns();
  const int64_t slots = op.num_physical_experts;
  check.Output("out.physical_to_logical_map", Tensor::Matrix(DType::kInt32, layers, slots));
  check.Output("out.logical_to_physical_map",
               Tensor::Matrix(DType::kInt32, layers * experts, slots - experts + 1));
  check.Output("out.logical_replica_count", Tensor::Matrix(DType::kInt32, layers, experts));
  check.Output("out.balance", Tensor::Vector(DType::kFloat32, layers));
  check.Output("out.moves", Tensor::Vector(DType::kInt32, layers));
}

void Lower(const Rebalance& op, Pipeline& pipeline) { pipeline.Add<RebalanceStage>().op = op; }

}  // namespace moeroute::kernels
