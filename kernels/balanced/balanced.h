#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/tensor.h"

namespace moeroute {

// Forced balanced routing, for benchmarks: id for id afd-plugin's `afd_balanced`. Routes walk a
// fixed cycle of experts, shifted by the source rank. Every weight is 1 / topk.
struct Balanced {
  Tensor live_rows;  // Optional: int32 [1].
  int64_t num_tokens = 0;
  int64_t num_experts = 0;
  int64_t topk = 0;
  int64_t ep_size = 0;
  int64_t ep_rank = 0;        // The source rank.
  int64_t topn_per_rank = 0;  // Use only each rank's first experts; 0 for all, shuffled.
  DType ids_dtype = DType::kInt32;

  struct Outputs {
    Tensor weights;  // float32 [num_tokens, topk].
    Tensor ids;      // ids_dtype [num_tokens, topk].
  } out;
};

MOEROUTE_DECLARE_OPERATOR(Balanced)

}  // namespace moeroute
