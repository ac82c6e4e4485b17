#include "kernels/balanced/balanced.h"

#include <numeric>
#include <random>

#include "kernels/balanced/cycle.h"
#include "kernels/size_limits.h"
#include "kernels/topk/selection.h"

namespace moeroute::kernels {

bool CheckCycle(const Balanced& op, Checker& check) {
  return check.Ranks(op.ep_size, op.num_experts) &&
         check.Range("ep_rank", op.ep_rank, 0, op.ep_size - 1, "ep_size - 1") &&
         check.Range("topn_per_rank", op.topn_per_rank, 0, op.num_experts / op.ep_size,
                     "the experts a rank") &&
         check.That(op.topn_per_rank == 0 || op.topk <= op.topn_per_rank * op.ep_size,
                    "topn_per_rank times ep_size must be at least topk (%d), got %d times %d",
                    op.topk, op.topn_per_rank, op.ep_size);
}

void LowerCycle(const Balanced& op, SelectArgs& args) {
  args.mode = SelectMode::kBalanced;
  args.experts = Narrow(op.num_experts);
  args.topk = Narrow(op.topk);
  args.pool_per_rank = Narrow(op.topn_per_rank);
  args.ranks = Partition(op.num_experts, op.ep_size);
  args.rank_count = Narrow(op.ep_size);
  args.source_rank = Narrow(op.ep_rank);
}

std::vector<int32_t> ShuffledExperts(int32_t experts) {
  std::vector<int32_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  // Not std::shuffle: the order must be the one that PyTorch draws.
  std::mt19937 random(1024);
  for (int32_t i = 0; i + 1 < experts; ++i)
    std::swap(order[i], order[i + random() % (experts - i)]);
  return order;
}

void ListFields(Balanced& op, FieldList& fields) {
  fields.Input("live_rows", op.live_rows);
  fields.Parameter("num_tokens", op.num_tokens);
  fields.Parameter("num_experts", op.num_experts);
  fields.Parameter("topk", op.topk);
  fields.Parameter("ep_size", op.ep_size);
  fields.Parameter("ep_rank", op.ep_rank);
  fields.Parameter("topn_per_rank", op.topn_per_rank);
  fields.Parameter("ids_dtype", op.ids_dtype);
  fields.Output("out.weights", op.out.weights);
  fields.Output("out.ids", op.out.ids);
}

void Validate(const Balanced& op, Checker& check) {
  if (check.Range("num_tokens", op.num_tokens, 0, kMaxTokens) &&
      check.Range("num_experts", op.num_experts, 1, kMaxExperts) &&
      check.Range("topk", op.topk, 1, op.num_experts, "the expert count") &&
      CheckCycle(op, check) && check.RowMasks({}, op.live_rows, op.num_tokens)) {
    DeclareRoutes(op.num_tokens, op.topk, op.ids_dtype, check);
  }
}

void Lower(const Balanced& op, Pipeline& pipeline) {
  LowerCycle(op, AddSelect(pipeline, op.out.weights, op.out.ids, {}, op.live_rows));
}

}  // namespace moeroute::kernels
