"""Compares moeroute's choice with vLLM's on their device, so that a graph's replays count too."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import RouterConfig, ops
from .._results import Topk

KINDS = ("equal", "tied", "different")
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(-1),
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def classify(
    config: RouterConfig,
    logits: Tensor,
    bias: Tensor | None,
    ours: Topk,
    weights: Tensor,
    ids: Tensor,
) -> Tensor:
    """How many tokens are of each kind. `weights` and `ids` are vLLM's."""
    rounding = max(4 * torch.finfo(logits.dtype).eps, 1e-5)
    ids, order = ids.long().sort(-1)
    our_ids, our_order = ours.ids.long().sort(-1)
    same_ids = (ids == our_ids).all(-1)
    close = torch.isclose(
        weights.float().gather(-1, order), ours.weights.gather(-1, our_order), rounding, 1e-6
    )
    equal = same_ids & (close | (ids < 0)).all(-1)

    # It is a tie if raising the keys of vLLM's experts by a rounding error makes them ours too.
    keys = _SCORES[config.scoring_func](logits.float())
    keys = keys if bias is None else keys + bias
    chosen = ids.clamp(0, config.num_experts - 1)
    keys = keys.scatter_add(-1, chosen, rounding * keys.gather(-1, chosen).abs())
    if config.num_expert_group > 1:
        _, raised = ops.grouped_topk(
            keys,
            num_expert_group=config.num_expert_group,
            topk_group=config.topk_group,
            topk=config.topk,
            group_score="max" if bias is None else "top2_sum",
        )
    else:
        raised = keys.topk(config.topk).indices
    tied = ~same_ids & (raised.sort(-1).values == ids).all(-1)
    return torch.stack((equal, tied, ~(equal | tied))).sum(-1)
