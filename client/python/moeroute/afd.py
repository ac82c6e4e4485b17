"""Stand-ins for functions of afd-plugin."""

import torch
from torch import Tensor

from . import ops
from ._api.results import DispatchPlan

__all__ = ["plan_dispatch"]


def plan_dispatch(
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    ffn_size: int,
    expert_per_rank: int,
    expert_bounds_probe: Tensor | None = None,
) -> DispatchPlan:
    """The asynchronous connector's, with its values and dtypes. The probe is not needed."""
    *counts, expand_idx, weights = ops.dispatch_plan(
        topk_ids, topk_weights.float(), ffn_size=ffn_size, expert_per_rank=expert_per_rank
    )
    wide = torch.cat(counts).long().split([ffn_size * expert_per_rank, ffn_size, ffn_size])
    return DispatchPlan._make((*wide, expand_idx, weights))
