#include "kernels/checker.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/fields.h"
#include "kernels/group/stage.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

constexpr int64_t kRanksPerNode = 8;

// Counts the tokens that reach each rank or, with fewer `counts`, each node.
GroupArgs& CountTokens(const DispatchLayout& op, const Tensor& counts, Pipeline& pipeline) {
  GroupArgs& args = AddGroup(pipeline, op.topk_ids, op.live_rows, op.num_experts);
  args.bucketing = Bucketing::kOncePerRow;
  args.buckets = Narrow(counts.size());
  args.ranks = Partition(op.num_experts, op.ep_size);
  args.log2_ranks_per_bucket = std::countr_zero<uint64_t>(op.ep_size / counts.size());
  args.counts = counts.as<int32_t>();
  return args;
}

}  // namespace

void ListFields(DispatchLayout& op, FieldList& fields) {
  fields.Input("topk_ids", op.topk_ids);
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("num_experts", op.num_experts);
  fields.Parameter("ep_size", op.ep_size);
  fields.Output("out.num_tokens_per_rank", op.out.num_tokens_per_rank);
  fields.Output("out.num_tokens_per_rdma_rank", op.out.num_tokens_per_rdma_rank);
  fields.Output("out.num_tokens_per_expert", op.out.num_tokens_per_expert);
  fields.Output("out.is_token_in_rank", op.out.is_token_in_rank);
}

void Validate(const DispatchLayout& op, Checker& check) {
  if (!check.TopkIds(op.topk_ids, op.live_rows) ||
      !check.Range("num_experts", op.num_experts, 1, kMaxExperts) ||
      !check.Ranks(op.ep_size, op.num_experts) ||
      !check.That(op.ep_size <= kRanksPerNode || op.ep_size % kRanksPerNode == 0,
                  "ep_size must be at most 8 (one node) or a multiple of 8, got %d", op.ep_size)) {
    return;
  }
  check.Output("out.num_tokens_per_rank", Tensor::Vector(DType::kInt32, op.ep_size));
  if (op.ep_size > kRanksPerNode) {
    check.Output("out.num_tokens_per_rdma_rank",
                 Tensor::Vector(DType::kInt32, op.ep_size / kRanksPerNode));
  }
  check.Output("out.num_tokens_per_expert", Tensor::Vector(DType::kInt32, op.num_experts));
  check.Output("out.is_token_in_rank",
               Tensor::Matrix(DType::kBool, op.topk_ids.rows(), op.ep_size));
}

void Lower(const DispatchLayout& op, Pipeline& pipeline) {
  CountTokens(op, op.out.num_tokens_per_rank, pipeline).membership =
      op.out.is_token_in_rank.as<uint8_t>();
  if (op.ep_size > kRanksPerNode) CountTokens(op, op.out.num_tokens_per_rdma_rank, pipeline);
  AddGroup(pipeline, op.topk_ids, op.live_rows, op.num_experts).counts =
      op.out.num_tokens_per_expert.as<int32_t>();
}

}  // namespace moeroute::kernels
