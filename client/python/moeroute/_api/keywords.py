"""The keyword arguments that `route`, `plan` and a plan's methods share."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypedDict

from .arrays import Array
from .fields import fields_of
from .out import Out, name_outputs
from .results import Routes


class Inputs(TypedDict, total=False):
    """Arrays that change from call to call, beside the logits."""

    hidden_states: Array | None
    is_padding: Array | None
    live_rows: Array | None
    input_ids: Array | None
    replay_ids: Array | None


class Constants(TypedDict, total=False):
    """Arrays that a plan copies, beside the bias."""

    gate_weight: Array | None
    gate_bias: Array | None
    expert_scale: Array | None
    tid2eid: Array | None
    logical_to_physical_map: Array | None
    logical_replica_count: Array | None
    expert_map: Array | None


class Stages(Constants, total=False):
    ids_dtype: Any
    ep_size: int
    ep_rank: int
    balanced: bool
    topn_per_rank: int
    num_physical_experts: int
    replica_choice: str
    record_load: bool
    num_shared_experts: int
    shared_weight: float
    shared_per_rank: bool
    dispatch_layout: bool
    dispatch_plan: bool
    block_size: int | None
    map_after: bool
    layer: int | None
    permute: bool
    num_local_experts: int
    group_size: int | None
    power_of_two: bool
    transposed_scales: bool
    skip_padding: bool


class RouteOptions(Inputs, Stages, total=False):
    pass


_NO_ROUTES = dict.fromkeys(field.name for field in dataclasses.fields(Routes))
_OUTPUTS = [field.short_name for field in fields_of("Route", "output")]


def run_route(
    run: Callable[[dict[str, Any]], dict[str, Array]], arguments: dict[str, Any], out: Routes | Out
) -> Routes:
    if out is not None:
        arguments["out"] = vars(out) if isinstance(out, Routes) else out
        name_outputs(arguments, _OUTPUTS)
    routes = object.__new__(Routes)  # A frozen dataclass is slow to initialise.
    vars(routes).update(_NO_ROUTES, **run(arguments))
    return routes
