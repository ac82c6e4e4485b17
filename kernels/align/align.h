#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/tensor.h"

namespace moeroute {

// Lists each expert's routes in ascending order, padded to whole blocks. Route t * topk + j is slot
// j of token t, and the padding is the number of routes. An id that is not an expert's is dropped.
//
// Ids ((2, 0), (2, 3), (-1, 2)) with 4 experts and blocks of 2 give
// sorted_token_ids (1 6 | 0 2 | 5 6 | 3 6 | 6 6), experts_ids (0 2 2 3 -1) and a count of 8.
struct AlignBlockSize {
  Tensor topk_ids;    // Integer [tokens, topk].
  Tensor expert_map;  // Optional: int32 [num_experts], global id to local id or -1.
  Tensor live_rows;   // Optional: int32 [1].
  int64_t num_experts = 0;
  int64_t block_size = 0;
  bool map_after = false;  // Group by global id, and map only the blocks' labels.

  // All int32. The two lists may be longer than needed, and are filled to their ends.
  struct Outputs {
    Tensor sorted_token_ids;     // [routes + min(routes, num_experts) * (block_size - 1)].
    Tensor experts_ids;          // One for each block of that, rounded up; -1 if unused.
    Tensor num_tokens_post_pad;  // [1]: how much of sorted_token_ids is used.
  } out;
};

MOEROUTE_DECLARE_OPERATOR(AlignBlockSize)

}  // namespace moeroute
