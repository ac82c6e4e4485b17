// Stages that turn chosen experts into the ids that a deployment uses. In both, an id that is not
// an expert's becomes -1, as do all ids of padding rows and of rows from `live_rows` on.
#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/options.h"
#include "kernels/tensor.h"

namespace moeroute {

// Logical to physical experts (EPLB). By default token t takes replica
// ((t * 2654435769) mod 2^32) mod max(count, 1) of each of its experts.
struct MapExperts {
  Tensor topk_ids;                 // Integer [tokens, topk].
  Tensor logical_to_physical_map;  // Integer [experts, most replicas].
  Tensor logical_replica_count;    // Integer [experts].
  Tensor is_padding;               // Optional: bool or uint8 [tokens].
  Tensor live_rows;                // Optional: int32 [1].
  int64_t num_physical_experts = 0;
  ReplicaChoice replica_choice = ReplicaChoice::kHash;
  int64_t ep_size = 0;  // With kLeastLoaded.

  struct Outputs {
    Tensor ids;   // Like topk_ids.
    Tensor load;  // int32 [num_physical_experts]: this call's routes to each.
  } out;
};

// Adds columns for shared experts, with ids from num_experts on.
struct AppendSharedExperts {
  Tensor topk_weights;  // float32 [tokens, topk].
  Tensor topk_ids;      // Integer [tokens, topk].
  Tensor is_padding;    // Optional: bool or uint8 [tokens].
  Tensor live_rows;     // Optional: int32 [1].
  int64_t num_experts = 0;
  int64_t num_shared_experts = 1;
  double shared_weight = 1;
  // One shared expert a rank, after that rank's own; routed ids move up to make room.
  bool shared_per_rank = false;
  int64_t ep_size = 0;  // With shared_per_rank.
  int64_t ep_rank = 0;

  struct Outputs {
    Tensor weights;  // float32 [tokens, topk + num_shared_experts].
    Tensor ids;      // The same shape, with the dtype of topk_ids.
  } out;
};

MOEROUTE_DECLARE_OPERATOR(MapExperts)
MOEROUTE_DECLARE_OPERATOR(AppendSharedExperts)

}  // namespace moeroute
