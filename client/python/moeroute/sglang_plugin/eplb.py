"""moeroute's planner, or a file, in SGLang's expert-parallel load balancer (EPLB)."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from .._engine import placements, settings
from .._files import models
from .config import LOG


class Saved:
    slots: Tensor | None = None  # Of MOEROUTE_EPLB_PLACEMENT, with a row for every layer.


def check(model_config: Any) -> None:
    """At the start, so that no rearrangement fails."""
    present = get_global_expert_location_metadata()
    if not settings.eplb_placement():
        LOG.info("moeroute places the experts, if SGLang has --enable-eplb")
        return
    if present is None or not get_exec().moe.enable_eplb:
        raise ValueError(
            "MOEROUTE_EPLB_PLACEMENT must go with --enable-eplb, for a model that has it, got "
            f"{settings.eplb_placement()!r} without"
        )
    model = models.of_config(model_config.hf_text_config)
    slots = present.physical_to_logical_map_cpu.clone().long()
    slots[model.moe_layers] = placements.saved_for(
        model.moe_layers,
        present.num_logical_experts,
        slots.shape[1],
        present.ep_size,
        lambda: model,
    )
    Saved.slots = slots


def _replicas(slots: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's slots, filled up with -1, and their number."""
    counts = slots.new_zeros(len(slots), experts).scatter_add_(1, slots, torch.ones_like(slots))
    firsts, turns = counts.cumsum(1) - counts, torch.arange(int(counts.max()))
    places = (firsts[..., None] + turns).clamp(max=slots.shape[1] - 1)
    listed = slots.argsort(dim=1, stable=True).gather(1, places.flatten(1)).view_as(places)
    return listed.where(turns < counts[..., None], -1), counts


def rebalance_experts(
    stock: Callable[..., Any],
    tokens_per_expert: Tensor,
    num_physical_experts: int,
    num_local_physical_experts: int,
    num_groups: int | None,
    num_nodes: int,
    algorithm: Any,
) -> Any:
    """SGLang does not pass its present placement."""
    sizes = num_physical_experts, num_local_physical_experts, num_groups, num_nodes
    if algorithm.name.startswith("elasticity_aware"):
        LOG.warning("moeroute leaves the placement to SGLang: %s avoids lost ranks", algorithm.name)
        return stock(tokens_per_expert, *sizes, algorithm)
    load, present = tokens_per_expert.sum(0), get_global_expert_location_metadata()
    shape = len(load), num_physical_experts
    slots = Saved.slots
    if slots is not None and slots.shape != shape:
        LOG.warning(
            "moeroute plans afresh: MOEROUTE_EPLB_PLACEMENT has %d slots a layer, and SGLang now "
            "%d",
            slots.shape[1],
            num_physical_experts,
        )
        slots = None
    if slots is None:
        current = None if present is None else present.physical_to_logical_map_cpu
        slots = placements.plan(
            load,
            num_physical_experts,
            num_groups or 1,
            num_nodes if algorithm.name.endswith("hierarchical") else 1,
            num_physical_experts // num_local_physical_experts,
            current if current is not None and current.shape == shape else None,
            LOG,
        )
    return slots.clone(), *_replicas(slots, load.shape[1])
