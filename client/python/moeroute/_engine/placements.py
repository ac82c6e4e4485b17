"""Placements for an engine's expert-parallel load balancer (EPLB): planned, or from a file."""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import local
from .._files import placements, reading
from .._files.models import Model
from . import settings

_MOST_GROUPS = 32
_SETTING = "MOEROUTE_EPLB_PLACEMENT"
_read_once = functools.cache(placements.read)


def read_saved() -> placements.Saved:
    return _read_once(_SETTING, settings.eplb_placement())


def saved_for(
    layers: Sequence[int], experts: int, slots: int, ranks: int, model: Callable[[], Model]
) -> Tensor:
    """Those layers' rows of the file. `model` is the whole one, for a file without numbers."""
    saved = read_saved()
    with reading.refusing(f"{_SETTING} must fit the engine", settings.eplb_placement()):
        if saved.ranks not in (0, ranks):
            raise ValueError(f"it is for {saved.ranks} ranks, and the engine has {ranks}")
        if saved.slots.shape[1] != slots:
            raise ValueError(f"it has {saved.slots.shape[1]} slots a layer, and the engine {slots}")
        if saved.layers is None:
            saved = saved._replace(layers=model().layers_of_rows(len(saved.slots)))
        rows = saved.rows_for(layers)
        for layer, row in zip(layers, rows, strict=True):
            if len(np.setxor1d(row, np.arange(experts))):
                raise ValueError(
                    f"its layer {layer} has {len(set(row))} experts up to {row.max()}, and the "
                    f"model {experts}"
                )
    return torch.from_numpy(rows)


def plan(
    load: Tensor,
    slots: int,
    groups: int,
    nodes: int,
    ranks: int,
    current: Tensor | None,
    log: logging.Logger,
) -> Tensor:
    """The expert in each slot, for a load of [MoE layers, experts]."""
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
