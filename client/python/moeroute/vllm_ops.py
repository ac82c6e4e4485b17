"""Four of vLLM's low-level calls, with its arguments, on moeroute's kernels.

from moeroute import vllm_ops as ops  # In place of: from vllm import _custom_ops as ops
"""

import torch
from torch import Tensor

from ._torch import fakes, gradients, library

__all__ = ["grouped_topk", "moe_align_block_size", "topk_sigmoid", "topk_softmax"]

grouped_topk = library.define(
    "vllm_grouped_topk",
    "GroupedTopk",
    "Tensor scores, int num_expert_group, int topk_group, int topk, bool renormalize, "
    "float routed_scaling_factor, Tensor? bias, int scoring_func=0, Tensor? is_padding=None",
    ("weights", "ids"),
    lambda scores, topk, **_: fakes.chosen(scores, topk),
    gradients.selection("none"),
    as_vllm=True,
)
topk_sigmoid, topk_softmax = (
    library.define(
        f"vllm_topk_{scoring}",
        f"Topk{scoring.title()}",
        "Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor(c!) token_expert_indices, "
        "Tensor gating_output, bool renormalize=False, Tensor? e_score_correction_bias=None, "
        f"{scale}Tensor? is_padding=None",
        (),
        lambda **_: None,
        renamed={
            "topk_weights": "out.weights",
            "topk_ids": "out.ids",
            "e_score_correction_bias": "bias",
        },
        derived=[("topk", "topk_weights", 1), ("ids_dtype", "topk_ids", -1)],
        as_vllm=True,
    )
    for scoring, scale in (("sigmoid", "float routed_scaling_factor=1.0, "), ("softmax", ""))
)
_ALIGNMENT = (
    "Tensor topk_ids, int num_experts, int block_size, Tensor(a!) sorted_token_ids, "
    "Tensor(b!) experts_ids, Tensor(c!) num_tokens_post_pad, Tensor? expert_map=None"
)
_align = library.define("_vllm_align", "AlignBlockSize", _ALIGNMENT, (), lambda **_: None)


def _align_and_scatter(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    """`scatter_idx` gets each route's number, or -1 if the route is dropped."""
    routes = topk_ids.numel()
    if scatter_idx is not None and (scatter_idx.dtype, scatter_idx.numel()) != (
        torch.int32,
        routes,
    ):
        raise RuntimeError(
            f"scatter_idx must be int32, with an element for each of the {routes} routes, got "
            f"{scatter_idx.dtype} {list(scatter_idx.shape)}"
        )
    outputs = sorted_token_ids, experts_ids, num_tokens_post_pad
    _align(topk_ids, num_experts, block_size, *outputs, expert_map)
    if scatter_idx is not None:
        kept = topk_ids.new_full((routes + 1,), -1, dtype=torch.int32)  # The last is the padding's.
        kept[sorted_token_ids] = sorted_token_ids
        scatter_idx.copy_(kept[:routes].view(scatter_idx.shape))


moe_align_block_size = library.declare(
    "vllm_moe_align_block_size", f"{_ALIGNMENT}, Tensor(d!)? scatter_idx=None", 0, lambda **_: None
)
library.LIBRARY.impl("vllm_moe_align_block_size", _align_and_scatter, "CompositeExplicitAutograd")
