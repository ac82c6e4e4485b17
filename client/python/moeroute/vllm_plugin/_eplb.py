"""moeroute's planner as the policy of vLLM's expert-parallel load balancer (EPLB)."""

import inspect
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _files, local
from . import _settings

_LOG = logging.getLogger(_settings.LOGGER)
_MOST_GROUPS = 32


def _saved(weight: Tensor, slots: int) -> Tensor:
    """A file may have rows for the dense layers too, which come first and which vLLM leaves out."""
    saved = _read()
    layers, experts = weight.shape
    rule = "MOEROUTE_EPLB_PLACEMENT must"
    if len(saved) < layers or saved.shape[1] != slots:
        raise ValueError(f"{rule} have {layers} layers of {slots} slots, got {list(saved.shape)}")
    for layer in saved[-layers:]:
        if odd := np.setxor1d(layer, np.arange(experts)).tolist():
            raise ValueError(
                f"{rule} have all {experts} experts in each layer and no other, got one that "
                f"differs by {odd[0]}"
            )
    return torch.tensor(saved[-layers:], dtype=torch.int64)


def _read() -> _files.Array:
    return _files.load_layers(
        "MOEROUTE_EPLB_PLACEMENT", _settings.eplb_placement(), "physical_to_logical_map"
    )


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
        if _settings.eplb_placement():
            return _saved(weight, num_replicas)
        # Otherwise vLLM's own planner takes no heed of the nodes either.
        by_node = 1 < num_nodes <= num_groups <= _MOST_GROUPS and num_groups % num_nodes == 0
        placement = local().rebalance(
            weight.cpu(),
            num_physical_experts=num_replicas,
            ep_size=num_ranks,
            current=None if old_global_expert_indices is None else old_global_expert_indices.cpu(),
            num_nodes=num_nodes if by_node else 1,
            num_expert_group=num_groups if by_node else 1,
        )
        _LOG.info(
            "moeroute moves %d experts, for a balance of %.3f",
            placement.moves.sum(),
            placement.balance.mean(),
        )
        slots: Tensor = placement.physical_to_logical_map
        return slots.long()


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
    if _settings.eplb_placement():
        _read()  # So that a bad file is refused at start.
    ours = {_form(each): each for each in (Policy, StatsPolicy)}
    try:
        from vllm.distributed.eplb.policy import EPLB_POLICIES

        if (theirs := _form(EPLB_POLICIES["default"])) not in ours:
            raise TypeError(f"rebalance_experts must take ({') or ('.join(ours)}), got ({theirs})")
    except (ImportError, KeyError, AttributeError, TypeError) as error:
        _LOG.warning("moeroute places no experts, as it does not fit this vLLM: %s", error)
    else:
        EPLB_POLICIES["default"] = ours[theirs]
        _LOG.info("moeroute places the experts, if vLLM has --enable-eplb")
