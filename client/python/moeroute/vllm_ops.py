"""Four of vLLM's low-level calls, with its arguments, on moeroute's kernels.

from moeroute import vllm_ops as ops  # In place of: from vllm import _custom_ops as ops
"""

from ._torch_library import define as _define
from .ops import _topk

__all__ = ["grouped_topk", "moe_align_block_size", "topk_sigmoid", "topk_softmax"]

grouped_topk = _define(
    "vllm_grouped_topk",
    "GroupedTopk",
    "Tensor scores, int num_expert_group, int topk_group, int topk, bool renormalize, "
    "float routed_scaling_factor, Tensor? bias, int scoring_func=0, Tensor? is_padding=None",
    ("weights", "ids"),
    lambda scores, topk, **_: _topk(scores, topk),
)
topk_sigmoid, topk_softmax = (
    _define(
        f"vllm_topk_{scoring}",
        f"Topk{scoring.title()}",
        "Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor(c!) token_expert_indices, "
        "Tensor gating_output, bool renormalize=False, Tensor? e_score_correction_bias=None, "
        f"{scale}Tensor? is_padding=None",
        (),
        lambda **_: None,
        fields={
            "topk_weights": "out.weights",
            "topk_ids": "out.ids",
            "token_expert_indices": "out.token_expert_indices",
            "e_score_correction_bias": "bias",
        },
        derived=[("topk", 0, 1), ("ids_dtype", 1, -1)],
    )
    for scoring, scale in (("sigmoid", "float routed_scaling_factor=1.0, "), ("softmax", ""))
)
moe_align_block_size = _define(
    "vllm_moe_align_block_size",
    "AlignBlockSize",
    "Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_token_ids, "
    "Tensor(b!) experts_ids, Tensor(c!) num_tokens_post_pad, Tensor? expert_map=None",
    (),
    lambda **_: None,
    fields={
        name: f"out.{name}" for name in ("sorted_token_ids", "experts_ids", "num_tokens_post_pad")
    },
)
