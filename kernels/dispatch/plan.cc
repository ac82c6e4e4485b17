#include "kernels/checker.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/fields.h"
#include "kernels/group/stage.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {

void ListFields(DispatchPlan& op, FieldList& fields) {
  fields.Input("topk_ids", op.topk_ids);
  fields.Input("topk_weights", op.topk_weights);
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("ffn_size", op.ffn_size);
  fields.Parameter("expert_per_rank", op.expert_per_rank);
  fields.Output("out.counts", op.out.counts);
  fields.Output("out.routed_per_rank", op.out.routed_per_rank);
  fields.Output("out.segment_start", op.out.segment_start);
  fields.Output("out.expand_idx", op.out.expand_idx);
  fields.Output("out.weights", op.out.weights);
}

void ValidatePlan(const DispatchPlan& op, const char* weights_name, Checker& check) {
  if (!check.TopkIds(op.topk_ids, op.live_rows) ||
      !check.TopkWeights(op.topk_weights, op.topk_ids) ||
      !check.Range("ffn_size", op.ffn_size, 1, kMaxExperts) ||
      !check.Range("expert_per_rank", op.expert_per_rank, 1, kMaxExperts / op.ffn_size,
                   "the limit for this ffn_size")) {
    return;
  }
  check.Output("out.counts", Tensor::Vector(DType::kInt32, op.ffn_size * op.expert_per_rank));
  check.Output("out.routed_per_rank", Tensor::Vector(DType::kInt32, op.ffn_size));
  check.Output("out.segment_start", Tensor::Vector(DType::kInt32, op.ffn_size));
  check.Output("out.expand_idx", Tensor::Vector(DType::kInt32, op.topk_ids.size()));
  check.Output(weights_name, Tensor::Vector(DType::kFloat32, op.topk_ids.size()));
}

void Validate(const DispatchPlan& op, Checker& check) { ValidatePlan(op, "out.weights", check); }

void Lower(const DispatchPlan& op, Pipeline& pipeline) {
  GroupArgs& args = AddGroup(pipeline, op.topk_ids, op.live_rows, op.ffn_size * op.expert_per_rank);
  args.bucketing = Bucketing::kEveryId;
  args.buckets += 2;
  args.ranks = Partition(op.ffn_size * op.expert_per_rank, op.ffn_size);
  args.counts = op.out.counts.as<int32_t>();
  args.weights = op.topk_weights.as<float>();
  args.sorted_tokens = op.out.expand_idx.as<int32_t>();
  args.sorted_weights = op.out.weights.as<float>();
  args.rank_counts = op.out.routed_per_rank.as<int32_t>();
  args.rank_starts = op.out.segment_start.as<int32_t>();
}

}  // namespace moeroute::kernels
