#include "kernels/align/align.h"

#include <algorithm>

#include "kernels/checker.h"
#include "kernels/fields.h"
#include "kernels/group/stage.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {

void ListFields(AlignBlockSize& op, FieldList& fields) {
  fields.Input("topk_ids", op.topk_ids);
  fields.Constant("expert_map", op.expert_map);
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("num_experts", op.num_experts);
  fields.Parameter("block_size", op.block_size);
  fields.Parameter("map_after", op.map_after);
  fields.Output("out.sorted_token_ids", op.out.sorted_token_ids);
  fields.Output("out.experts_ids", op.out.experts_ids);
  fields.Output("out.num_tokens_post_pad", op.out.num_tokens_post_pad);
}

void Validate(const AlignBlockSize& op, Checker& check) {
  if (!check.TopkIds(op.topk_ids, op.live_rows) ||
      !check.Range("num_experts", op.num_experts, 1, kMaxExperts) ||
      !check.Range("block_size", op.block_size, 1, INT32_MAX) ||
      !check.OptionalVector("expert_map", op.expert_map, {DType::kInt32}, op.num_experts,
                            "one an expert")) {
    return;
  }
  const int64_t routes = op.topk_ids.size();
  const int64_t capacity = routes + std::min(routes, op.num_experts) * (op.block_size - 1);
  check.That(capacity <= kMaxOutputElements,
             "block_size must keep sorted_token_ids within %d entries, got %d, which needs %d",
             kMaxOutputElements, op.block_size, capacity);
  check.Output("out.sorted_token_ids", Tensor::Vector(DType::kInt32, capacity),
               /*may_be_longer=*/true);
  check.Output("out.experts_ids", Tensor::Vector(DType::kInt32, CeilDiv(capacity, op.block_size)),
               /*may_be_longer=*/true);
  check.Output("out.num_tokens_post_pad", Tensor::Vector(DType::kInt32, 1));
}

void Lower(const AlignBlockSize& op, Pipeline& pipeline) {
  GroupArgs& args = AddGroup(pipeline, op.topk_ids, op.live_rows, op.num_experts);
  args.map = op.expert_map.as<int32_t>();
  args.map_after = op.map_after;
  args.block_size = Divisor(op.block_size);
  args.total = op.out.num_tokens_post_pad.as<int32_t>();
  args.sorted = op.out.sorted_token_ids.as<int32_t>();
  args.sorted_capacity = Narrow(op.out.sorted_token_ids.size());
  args.block_experts = op.out.experts_ids.as<int32_t>();
  args.block_capacity = Narrow(op.out.experts_ids.size());
}

}  // namespace moeroute::kernels
