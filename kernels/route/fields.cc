#include "kernels/fields.h"

#include "kernels/route/route.h"

namespace moeroute::kernels {

void ListFields(Route& op, FieldList& fields) {
  fields.Activations("logits", op.logits);
  fields.Activations("hidden_states", op.hidden_states);
  fields.Constant("gate_weight", op.gate_weight);
  fields.Constant("gate_bias", op.gate_bias);
  fields.Constant("bias", op.bias);
  fields.RowMask("is_padding", op.is_padding);
  fields.Input("live_rows", op.live_rows);
  fields.Input("input_ids", op.input_ids);
  fields.RowIds("replay_ids", op.replay_ids, op.balanced ? 0 : op.config.topk);
  fields.Constant("expert_scale", op.expert_scale);
  fields.Constant("tid2eid", op.tid2eid);
  fields.Constant("logical_to_physical_map", op.logical_to_physical_map);
  fields.Constant("logical_replica_count", op.logical_replica_count);
  fields.Constant("expert_map", op.expert_map);

  fields.Parameter("config.num_experts", op.config.num_experts);
  fields.Parameter("config.topk", op.config.topk);
  fields.Parameter("config.num_expert_group", op.config.num_expert_group);
  fields.Parameter("config.topk_group", op.config.topk_group);
  fields.Parameter("config.scoring_func", op.config.scoring_func);
  fields.Parameter("config.group_score", op.config.group_score);
  fields.Parameter("config.renormalize", op.config.renormalize);
  fields.Parameter("config.routed_scaling_factor", op.config.routed_scaling_factor);
  fields.Parameter("config.select_on_logits", op.config.select_on_logits);
  fields.Parameter("config.hash_routing", op.config.hash_routing);
  fields.Parameter("config.renormalize_epsilon", op.config.renormalize_epsilon);
  fields.Parameter("config.renormalize_floor", op.config.renormalize_floor);
  fields.Parameter("config.rule", op.config.rule);
  fields.Parameter("config.jitter", op.config.jitter);
  fields.Parameter("config.num_shared_logits", op.config.num_shared_logits);
  fields.Parameter("config.logit_scale", op.config.logit_scale);
  fields.Parameter("config.logit_softcap", op.config.logit_softcap);
  fields.Parameter("config.needs_expert_scale", op.config.needs_expert_scale);
  fields.Parameter("ids_dtype", op.ids_dtype);
  fields.Parameter("ep_size", op.ep_size);
  fields.Parameter("ep_rank", op.ep_rank);
  fields.Parameter("balanced", op.balanced);
  fields.Parameter("topn_per_rank", op.topn_per_rank);
  fields.Parameter("num_physical_experts", op.num_physical_experts);
  fields.Parameter("replica_choice", op.replica_choice);
  fields.Parameter("record_load", op.record_load);
  fields.Parameter("num_shared_experts", op.num_shared_experts);
  fields.Parameter("shared_weight", op.shared_weight);
  fields.Parameter("shared_per_rank", op.shared_per_rank);
  fields.Parameter("dispatch_layout", op.dispatch_layout);
  fields.Parameter("dispatch_plan", op.dispatch_plan);
  fields.Parameter("block_size", op.block_size);
  fields.Parameter("map_after", op.map_after);
  fields.Parameter("layer", op.layer);
  fields.Parameter("permute", op.permute);
  fields.Parameter("num_local_experts", op.num_local_experts);
  fields.Parameter("group_size", op.group_size);
  fields.Parameter("power_of_two", op.power_of_two);
  fields.Parameter("transposed_scales", op.transposed_scales);
  fields.Parameter("skip_padding", op.skip_padding);

  fields.Output("out.weights", op.out.weights);
  fields.Output("out.ids", op.out.ids);
  fields.Output("out.sorted_token_ids", op.out.sorted_token_ids);
  fields.Output("out.experts_ids", op.out.experts_ids);
  fields.Output("out.num_tokens_post_pad", op.out.num_tokens_post_pad);
  fields.Output("out.load", op.out.load);
  fields.Output("out.num_tokens_per_rank", op.out.num_tokens_per_rank);
  fields.Output("out.num_tokens_per_rdma_rank", op.out.num_tokens_per_rdma_rank);
  fields.Output("out.num_tokens_per_expert", op.out.num_tokens_per_expert);
  fields.Output("out.is_token_in_rank", op.out.is_token_in_rank);
  fields.Output("out.counts", op.out.counts);
  fields.Output("out.routed_per_rank", op.out.routed_per_rank);
  fields.Output("out.segment_start", op.out.segment_start);
  fields.Output("out.expand_idx", op.out.expand_idx);
  fields.Output("out.dispatch_weights", op.out.dispatch_weights);
  fields.Output("out.rows", op.out.rows);
  fields.Output("out.scales", op.out.scales);
  fields.Output("out.row_of_route", op.out.row_of_route);
  fields.Output("out.expert_of_row", op.out.expert_of_row);
  fields.Output("out.expert_ends", op.out.expert_ends);
}

}  // namespace moeroute::kernels
