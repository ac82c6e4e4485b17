// The operators at both ends of the experts, which move and sum rows of hidden states.
#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/tensor.h"

namespace moeroute {

// To FP8 E4M3, with a float32 scale for each group of columns: their largest magnitude over 448. A
// value that is not finite becomes NaN, and has no part in its group's scale.
struct Quantize {
  Tensor hidden_states;            // float [tokens, hidden].
  int64_t group_size = 128;        // A divisor of `hidden`, or 0 for one scale a token.
  bool power_of_two = false;       // Round each scale up to one.
  bool transposed_scales = false;  // [groups, tokens rounded up to 4], as DeepGEMM reads them.

  struct Outputs {
    Tensor rows;    // float8_e4m3fn [tokens, hidden].
    Tensor scales;  // float32 [tokens, groups].
  } out;
};

// Gives each route a row, in the order of AlignBlockSize, and copies its token there.
//
// Ids ((2, 0), (2, 3), (-1, 2)) with 4 experts and blocks of 2 give row_of_route ((2, 0), (3, 6),
// (-1, 4)), expert_of_row (0 -1 | 2 2 | 2 -1 | 3 -1 | -1 -1) and expert_ends (1 2 5 7).
struct Permute {
  static constexpr int64_t kUnquantized = -1;

  Tensor hidden_states;  // Optional: [tokens, hidden]. Without it there are only the tables.
  Tensor topk_ids;       // Integer [tokens, topk].
  Tensor scales;         // float32 [tokens, groups], with hidden states in float8_e4m3fn.
  Tensor expert_map;     // Optional: int32 [num_experts], global id to local id or -1.
  Tensor live_rows;      // Optional: int32 [1].
  int64_t num_experts = 0;
  int64_t num_local_experts = 0;  // With expert_map: how many it maps to. 0 means num_experts.
  int64_t block_size = 0;
  int64_t group_size = kUnquantized;  // Or as Quantize's, like the next two.
  bool power_of_two = false;
  bool transposed_scales = false;
  bool skip_padding = false;  // Leave the rows and scales that no route has, which else are zeros.

  // There are routes + min(routes, local experts) * (block_size - 1) rows, in whole blocks.
  struct Outputs {
    Tensor rows;           // [rows, hidden].
    Tensor scales;         // float32 [rows, groups], if the rows are in float8_e4m3fn.
    Tensor row_of_route;   // int32 [tokens, topk]; -1 if it is dropped.
    Tensor expert_of_row;  // int32 [rows]; -1 for padding.
    Tensor expert_ends;    // int32 [local experts]: one past each one's last row.
  } out;
};

// For each token, `scale` times the sum of its routes' rows times their weights, plus `shared`. It
// adds in float32, in the order of the slots, and rounds once. A route is left out if its row does
// not exist, or if its id is not a local expert's.
struct Combine {
  Tensor rows;          // float [rows, hidden].
  Tensor weights;       // Optional: float32 [tokens, topk].
  Tensor row_of_route;  // Optional: integer [tokens, topk]. By default the routes are in order.
  Tensor shared;        // Optional: [tokens, hidden], of the dtype of `rows`.
  Tensor topk_ids;      // Optional: integer [tokens, topk].
  Tensor expert_map;    // Optional, with topk_ids: int32 [experts], global id to local id or -1.
  int64_t topk = 0;     // Needed only if no tensor tells it.
  double scale = 1;

  struct Outputs {
    Tensor hidden_states;  // [tokens, hidden], of the dtype of `rows`.
  } out;
};

MOEROUTE_DECLARE_OPERATOR(Quantize)
MOEROUTE_DECLARE_OPERATOR(Permute)
MOEROUTE_DECLARE_OPERATOR(Combine)

}  // namespace moeroute
