// What an all-to-all needs to send tokens to expert-parallel ranks. Each rank holds a run of
// consecutive experts, and the first num_experts % ep_size hold one more. Rows from `live_rows` on
// count as having ids -1.
#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/tensor.h"

namespace moeroute {

// DeepEP's get_dispatch_layout. An id that is not an expert's is ignored.
struct DispatchLayout {
  Tensor topk_ids;   // Integer [tokens, topk].
  Tensor live_rows;  // Optional: int32 [1].
  int64_t num_experts = 0;
  int64_t ep_size = 0;  // At most 8 (one node), or a multiple of 8.

  struct Outputs {
    Tensor num_tokens_per_rank;       // int32 [ep_size]: tokens with an expert there.
    Tensor num_tokens_per_rdma_rank;  // int32 [ep_size / 8], the same by node; only above 8 ranks.
    Tensor num_tokens_per_expert;     // int32 [num_experts]: routes.
    Tensor is_token_in_rank;          // bool [tokens, ep_size].
  } out;
};

// afd-plugin's plan_dispatch: the routes in order of expert, and of route within an expert.
// Negative ids come first and ids that are too large last; neither is counted.
struct DispatchPlan {
  Tensor topk_ids;      // Integer [tokens, topk].
  Tensor topk_weights;  // float32 [tokens, topk].
  Tensor live_rows;     // Optional: int32 [1].
  int64_t ffn_size = 0;
  int64_t expert_per_rank = 0;

  struct Outputs {
    Tensor counts;           // int32 [ffn_size * expert_per_rank]: routes an expert.
    Tensor routed_per_rank;  // int32 [ffn_size].
    Tensor segment_start;    // int32 [ffn_size]: where each rank's routes begin.
    Tensor expand_idx;       // int32 [routes]: each ordered route's token.
    Tensor weights;          // float32 [routes]: its weight.
  } out;
};

MOEROUTE_DECLARE_OPERATOR(DispatchLayout)
MOEROUTE_DECLARE_OPERATOR(DispatchPlan)

namespace kernels {
// Validate(), where out.weights goes by another name.
void ValidatePlan(const DispatchPlan& op, const char* weights_name, Checker& check);
}  // namespace kernels

}  // namespace moeroute
