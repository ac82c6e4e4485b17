#include "kernels/fields.h"
#include "kernels/placement/stages.h"
#include "kernels/size_limits.h"
#include "kernels/topk/selection.h"

namespace moeroute::kernels {

int64_t ExpertsWithShared(const AppendSharedExperts& op) {
  return op.num_experts + (op.shared_per_rank ? op.ep_size : op.num_shared_experts);
}

bool CheckShared(const AppendSharedExperts& op, Checker& check) {
  if (op.shared_per_rank) {
    check.That(op.num_shared_experts == 1,
               "num_shared_experts must be 1 with shared_per_rank, got %d", op.num_shared_experts);
    if (check.Ranks(op.ep_size, op.num_experts)) {
      check.Range("ep_rank", op.ep_rank, 0, op.ep_size - 1, "ep_size - 1");
    }
  }
  return check.Range("num_shared_experts", op.num_shared_experts, 0, kMaxExperts) &&
         check.That(ExpertsWithShared(op) <= kMaxExperts,
                    "num_shared_experts must keep the expert count within %d, but makes it %d",
                    kMaxExperts, ExpertsWithShared(op)) &&
         check.FiniteFloat("shared_weight", op.shared_weight);
}

void LowerShared(const AppendSharedExperts& op, SelectArgs& args) {
  args.shared_weight = static_cast<float>(op.shared_weight);
  args.shared_per_rank = op.shared_per_rank;
  args.first_shared_id = Narrow(op.num_experts);
  if (!op.shared_per_rank) return;
  args.ranks = Partition(op.num_experts, op.ep_size);
  args.first_shared_id = args.ranks.FirstOf(Narrow(op.ep_rank) + 1) + Narrow(op.ep_rank);
}

void ListFields(AppendSharedExperts& op, FieldList& fields) {
  fields.Input("topk_weights", op.topk_weights);
  fields.Input("topk_ids", op.topk_ids);
  fields.RowMask("is_padding", op.is_padding);
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("num_experts", op.num_experts);
  fields.Parameter("num_shared_experts", op.num_shared_experts);
  fields.Parameter("shared_weight", op.shared_weight);
  fields.Parameter("shared_per_rank", op.shared_per_rank);
  fields.Parameter("ep_size", op.ep_size);
  fields.Parameter("ep_rank", op.ep_rank);
  fields.Output("out.weights", op.out.weights);
  fields.Output("out.ids", op.out.ids);
}

void Validate(const AppendSharedExperts& op, Checker& check) {
  const Tensor& ids = op.topk_ids;
  if (check.TopkIds(ids, op.live_rows) && check.TopkWeights(op.topk_weights, ids) &&
      check.RowMasks(op.is_padding, {}, ids.rows()) &&
      check.Range("num_experts", op.num_experts, 1, kMaxExperts) && CheckShared(op, check)) {
    DeclareRoutes(ids.rows(), ids.columns() + op.num_shared_experts, ids.dtype, check);
  }
}

void Lower(const AppendSharedExperts& op, Pipeline& pipeline) {
  SelectArgs& args = AddSelect(pipeline, op.out.weights, op.out.ids, op.is_padding, op.live_rows);
  args.mode = SelectMode::kGiven;
  args.experts = Narrow(op.num_experts);
  args.topk = Narrow(op.topk_ids.columns());
  args.table = IntegersOf(op.topk_ids);
  args.given_weights = op.topk_weights.as<float>();
  LowerShared(op, args);
}

}  // namespace moeroute::kernels
