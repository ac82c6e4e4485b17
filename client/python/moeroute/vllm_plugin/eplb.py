"""moeroute's planner as the policy of vLLM's expert-parallel load balancer (EPLB)."""

import inspect
from typing import Any

from torch import Tensor

from .._engine import placements, settings
from .config import LOG


class Policy:
    @classmethod
    def rebalance_experts(
        cls,
        weight: Tensor,
        num_replicas: int,
        num_groups: int,
        num_nodes: int,
        num_ranks: int,
        old_global_expert_indices: Tensor | None = None,
    ) -> Tensor:
        sizes = num_replicas, num_groups, num_nodes, num_ranks
        return placements.place(weight, *sizes, old_global_expert_indices, LOG)


class StatsPolicy:
    """The form that later releases have."""

    @classmethod
    def rebalance_experts(
        cls, stats: Any, old_global_expert_indices: Tensor | None = None
    ) -> Tensor:
        sizes = stats.num_replicas, stats.num_groups, stats.num_nodes, stats.num_gpus
        return Policy.rebalance_experts(
            stats.global_expert_load_window, *sizes, old_global_expert_indices
        )


def _form(policy: Any) -> str:
    return ", ".join(inspect.signature(policy().rebalance_experts).parameters)


def register() -> None:
    """vLLM's settings take no policy of another name."""
    if settings.eplb_placement():
        placements.read_saved()  # So that a bad file is refused at start.
    ours = {_form(each): each for each in (Policy, StatsPolicy)}
    try:
        from vllm.distributed.eplb.policy import EPLB_POLICIES

        if (theirs := _form(EPLB_POLICIES["default"])) not in ours:
            raise TypeError(f"rebalance_experts must take ({') or ('.join(ours)}), got ({theirs})")
    except (ImportError, KeyError, AttributeError, TypeError) as error:
        LOG.warning("moeroute places no experts, as it does not fit this vLLM: %s", error)
    else:
        EPLB_POLICIES["default"] = ours[theirs]
        LOG.info("moeroute places the experts, if vLLM has --enable-eplb")
