// Plans which expert each slot holds, so that the ranks are evenly loaded and few weights move.
// docs/balancing.md has the rules.
#pragma once

#include <cstdint>

#include "kernels/declare_operator.h"
#include "kernels/tensor.h"

namespace moeroute {

// It is computed on the host, so a call with tensors on a GPU waits for its stream.
struct Rebalance {
  Tensor load;     // Integer or float [layers, experts], by logical expert.
  Tensor current;  // Optional: integer [layers, slots], a physical_to_logical_map. -1 is empty.
  int64_t num_physical_experts = 0;  // A layer's slots. Each rank has an equal run of them.
  int64_t ep_size = 0;
  int64_t max_moves = -1;  // In all layers together, or -1 for no limit. Only with `current`.
  int64_t num_nodes = 1;
  int64_t num_expert_group = 1;

  struct Outputs {
    Tensor physical_to_logical_map;  // int32 [layers, num_physical_experts].
    // int32 [layers * experts, num_physical_experts - experts + 1], padded with -1.
    Tensor logical_to_physical_map;
    Tensor logical_replica_count;  // int32 [layers, experts].
    Tensor balance;                // float32 [layers]: the mean rank's load over the busiest's.
    Tensor moves;                  // int32 [layers]: slots whose expert their rank did not have.
  } out;
};

MOEROUTE_DECLARE_OPERATOR(Rebalance)

}  // namespace moeroute
