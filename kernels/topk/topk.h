// Top-k selection of experts. docs/operators.md has the exact rules.
//
// In each, slot 0 is the best key (score plus bias), ties go to the lower id, and a weight never
// includes the bias. A padding row gets ids -1. Rows from `live_rows` on are not read, and get ids
// -1 and weights 0.
#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/options.h"
#include "kernels/tensor.h"

namespace moeroute {

// Keeps the best `topk_group` groups of experts, then the best `topk` experts in them.
struct GroupedTopk {
  Tensor scores;      // float [tokens, experts].
  Tensor bias;        // Optional: float [experts].
  Tensor is_padding;  // Optional: bool or uint8 [tokens].
  Tensor live_rows;   // Optional: int32 [1].
  int64_t num_expert_group = 0;
  int64_t topk_group = 0;
  int64_t topk = 0;
  bool renormalize = false;
  double routed_scaling_factor = 1;
  ScoringFunc scoring_func = ScoringFunc::kNone;
  GroupScore group_score = GroupScore::kAuto;
  Precision precision = Precision::kFp32;
  DType ids_dtype = DType::kInt32;

  struct Outputs {
    Tensor weights;  // float32 [tokens, topk].
    Tensor ids;      // ids_dtype [tokens, topk].
  } out;
};

// The best `topk` of all experts, scored by `kScoring`.
template <ScoringFunc kScoring>
struct FlatTopk {
  Tensor gating_output;  // float [tokens, experts].
  Tensor bias;           // Optional: float32 [experts].
  Tensor is_padding;     // Optional: bool or uint8 [tokens].
  Tensor live_rows;      // Optional: int32 [1].
  int64_t topk = 0;
  bool renormalize = false;
  double routed_scaling_factor = 1;
  bool select_on_logits = false;  // Rank by logit rather than score. Not with a bias.
  DType ids_dtype = DType::kInt32;

  struct Outputs {
    Tensor weights;               // float32 [tokens, topk].
    Tensor ids;                   // ids_dtype [tokens, topk].
    Tensor token_expert_indices;  // int32 [tokens, topk]: slot * tokens + token.
  } out;
};

using TopkSigmoid = FlatTopk<ScoringFunc::kSigmoid>;
using TopkSoftmax = FlatTopk<ScoringFunc::kSoftmax>;
using TopkSqrtSoftplus = FlatTopk<ScoringFunc::kSqrtSoftplus>;

// DeepSeek-V4's hash layers: a token's experts are a row of a table, and their weights are their
// square-root softplus scores. A token or entry out of range gives id -1 and weight 0.
struct TopkHash {
  Tensor gating_output;  // float [tokens, experts].
  Tensor input_ids;      // Integer [tokens].
  Tensor tid2eid;        // Integer [vocabulary, topk].
  Tensor is_padding;     // Optional: bool or uint8 [tokens]. Such rows get weights 0.
  Tensor live_rows;      // Optional: int32 [1].
  bool renormalize = false;
  double routed_scaling_factor = 1;
  DType ids_dtype = DType::kInt32;

  struct Outputs {
    Tensor weights;  // float32 [tokens, topk].
    Tensor ids;      // ids_dtype [tokens, topk].
  } out;
};

MOEROUTE_DECLARE_OPERATOR(GroupedTopk)
MOEROUTE_DECLARE_OPERATOR(TopkSigmoid)
MOEROUTE_DECLARE_OPERATOR(TopkSoftmax)
MOEROUTE_DECLARE_OPERATOR(TopkSqrtSoftplus)
MOEROUTE_DECLARE_OPERATOR(TopkHash)

}  // namespace moeroute
