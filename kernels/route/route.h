#pragma once

#include <cstdint>

#include "kernels/config/router_config.h"
#include "kernels/declare_operator.h"
#include "kernels/tensor.h"

namespace moeroute {

// A MoE layer's whole routing in one call. It selects experts as `config` says, and then runs the
// stages that are asked for, in the order of the members. Each gives what the operator of that name
// gives, and sees the expert count that the stages before it leave.
struct Route {
  RouterConfig config;
  Tensor logits;      // float [tokens, config.num_experts and any shared], unless there is a gate.
  Tensor bias;        // Optional: float [config.num_experts].
  Tensor is_padding;  // Optional: bool or uint8 [tokens].
  Tensor live_rows;   // Optional: int32 [1].
  DType ids_dtype = DType::kInt32;

  // TopkHash, with config.hash_routing.
  Tensor input_ids;
  Tensor tid2eid;

  // The topology, for `balanced`, `shared_per_rank` and both kinds of dispatch.
  int64_t ep_size = 0;
  int64_t ep_rank = 0;

  // Balanced, in place of the selection. With a map it is over the physical experts.
  bool balanced = false;
  int64_t topn_per_rank = 0;

  // MapExperts, if the map is given. Load can be recorded without one.
  Tensor logical_to_physical_map;
  Tensor logical_replica_count;
  int64_t num_physical_experts = 0;
  bool record_load = false;

  // AppendSharedExperts.
  int64_t num_shared_experts = 0;
  double shared_weight = 1;
  bool shared_per_rank = false;

  // DispatchLayout, and DispatchPlan with the experts divided over ep_size ranks, rounded up.
  bool dispatch_layout = false;
  bool dispatch_plan = false;

  // AlignBlockSize, unless block_size is 0.
  int64_t block_size = 0;
  Tensor expert_map;
  bool map_after = false;

  static constexpr int64_t kUncounted = -2;  // As a `layer`, for calls that are not real traffic.
  // Under which layer a server counts the load. By default a plan's place in its lane, or none.
  int64_t layer = -1;

  // Gate, before all the others, in place of `logits`.
  Tensor hidden_states;
  Tensor gate_weight;
  Tensor gate_bias;

  ReplicaChoice replica_choice = ReplicaChoice::kHash;  // Of MapExperts.
  // Optional: float, one a logit. Each weight is multiplied by its expert's, after all else.
  Tensor expert_scale;
  // Optional: integer [tokens, config.topk]. These logical experts are weighed in place of the
  // best.
  Tensor replay_ids;

  // Permute's tables, with block_size and expert_map, in place of AlignBlockSize.
  bool permute = false;
  int64_t num_local_experts = 0;
  // Quantize of `hidden_states`, unless group_size is -1. With `permute` it is into those rows.
  int64_t group_size = -1;
  bool power_of_two = false;
  bool transposed_scales = false;
  bool skip_padding = false;

  // Those of a stage that did not run are not given.
  struct Outputs {
    Tensor weights;
    Tensor ids;
    Tensor sorted_token_ids;
    Tensor experts_ids;
    Tensor num_tokens_post_pad;
    Tensor load;
    Tensor num_tokens_per_rank;
    Tensor num_tokens_per_rdma_rank;
    Tensor num_tokens_per_expert;
    Tensor is_token_in_rank;
    Tensor counts;
    Tensor routed_per_rank;
    Tensor segment_start;
    Tensor expand_idx;
    Tensor dispatch_weights;  // DispatchPlan's `weights`.
    Tensor hidden_states;     // Only from a lane that carries them.
    Tensor rows;
    Tensor scales;
    Tensor row_of_route;
    Tensor expert_of_row;
    Tensor expert_ends;
  } out;
};

MOEROUTE_DECLARE_OPERATOR(Route)

namespace kernels {
// For a valid route: the ids below this are those whose load is counted. Shared experts come after
// the others, and so are left out, unless each rank has its own.
int64_t CountedIds(const Route& op);
}  // namespace kernels

}  // namespace moeroute
