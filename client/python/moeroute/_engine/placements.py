"""Placements for an engine's expert-parallel load balancer (EPLB): planned, or from a file."""

import logging

import numpy as np
import torch
from torch import Tensor

from .. import local
from .._files import placements, reading
from . import settings

_MOST_GROUPS = 32


def read_saved() -> reading.Array:
    return placements.load("MOEROUTE_EPLB_PLACEMENT", settings.eplb_placement())


def _saved(layers: int, experts: int, slots: int) -> Tensor:
    """A file may have rows for the dense layers too, which come first."""
    saved = read_saved()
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


def place(
    load: Tensor,
    slots: int,
    groups: int,
    nodes: int,
    ranks: int,
    current: Tensor | None,
    log: logging.Logger,
) -> Tensor:
    """The expert in each slot, for a load of [MoE layers, experts]."""
    if settings.eplb_placement():
        return _saved(load.shape[0], load.shape[1], slots)
    # Otherwise the engines' own planners take no heed of the nodes either.
    by_node = 1 < nodes <= groups <= _MOST_GROUPS and groups % nodes == 0
    placement = local().rebalance(
        load.cpu(),
        num_physical_experts=slots,
        ep_size=ranks,
        current=None if current is None else current.cpu(),
        num_nodes=nodes if by_node else 1,
        num_expert_group=groups if by_node else 1,
    )
    log.info(
        "moeroute moves %d experts, for a balance of %.3f",
        placement.moves.sum(),
        placement.balance.mean(),
    )
    experts: Tensor = placement.physical_to_logical_map
    return experts.long()
