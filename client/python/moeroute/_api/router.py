"""The operators. docs/operators.md has their exact rules, and docs/python.md those of arrays."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeVar, Unpack

from .. import _native
from .arrays import Array, as_numbers
from .config import RouterConfig, config_fields
from .keywords import RouteOptions, Stages, run_route
from .lane import Lane, open_lane
from .out import Out, name_outputs
from .plan import Plan
from .results import (
    Alignment,
    DispatchLayout,
    DispatchPlan,
    FlatTopk,
    MappedExperts,
    Permuted,
    Placement,
    Quantized,
    Routes,
    Topk,
)
from .source import Source
from .tls import Tls, tls_files

_Result = TypeVar(
    "_Result",
    Topk,
    FlatTopk,
    Alignment,
    MappedExperts,
    DispatchLayout,
    DispatchPlan,
    Quantized,
    Permuted,
)


class Options(TypedDict, total=False):
    """What every operator takes."""

    live_rows: Array | None
    out: Out


class TopkOptions(Options, total=False):
    renormalize: bool
    routed_scaling_factor: float
    ids_dtype: Any


class FlatOptions(TopkOptions, total=False):
    select_on_logits: bool


class ScaleOptions(TypedDict, total=False):
    power_of_two: bool
    transposed_scales: bool
    out: Out


class PermuteOptions(ScaleOptions, total=False):
    live_rows: Array | None
    scales: Array | None
    expert_map: Array | None
    num_local_experts: int
    skip_padding: bool


class Router:
    """Runs operators, here or in a server. Made by `local` or `connect`. Thread-safe."""

    def __init__(self, native: _native.Router) -> None:
        self._native = native
        self._execute: Callable[[str, dict[str, Any]], dict[str, Array]] = native.run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the connection, and lets go of the tensors that were shared over it."""
        self._native.close()

    def _run(self, name: str, result: type[_Result], arguments: dict[str, Any]) -> _Result:
        if "out" in arguments:
            name_outputs(arguments, result._fields)
        return result._make(map(self._execute(name, arguments).get, result._fields))

    def _flat(
        self,
        name: str,
        logits: Array,
        bias: Array | None,
        is_padding: Array | None,
        topk: int,
        options: Mapping[str, Any],
    ) -> FlatTopk:
        arrays = {"gating_output": logits, "bias": bias, "is_padding": is_padding}
        return self._run(name, FlatTopk, {**arrays, "topk": topk, "ids_dtype": None, **options})

    def gate(
        self,
        hidden_states: Array,
        gate_weight: Array,
        gate_bias: Array | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """float32 logits, whose bits do not depend on the batch."""
        arrays = {
            "hidden_states": hidden_states,
            "gate_weight": gate_weight,
            "gate_bias": gate_bias,
        }
        return self._execute("Gate", {**arrays, "out": {"logits": out}})["logits"]

    def grouped_topk(
        self,
        scores: Array,
        bias: Array | None = None,
        is_padding: Array | None = None,
        *,
        num_expert_group: int,
        topk_group: int,
        topk: int,
        scoring_func: str | int = "none",
        group_score: str | None = None,
        precision: str = "fp32",
        **options: Unpack[TopkOptions],
    ) -> Topk:
        """Keeps the best `topk_group` groups of experts, then the best `topk` experts in them."""
        parameters = {
            "num_expert_group": num_expert_group,
            "topk_group": topk_group,
            "topk": topk,
            "scoring_func": scoring_func,
            "group_score": group_score,
            "precision": precision,
            "ids_dtype": None,
            **options,
        }
        arrays = {"scores": scores, "bias": bias, "is_padding": is_padding}
        return self._run("GroupedTopk", Topk, arrays | parameters)

    def topk_sigmoid(
        self,
        gating_output: Array,
        bias: Array | None = None,
        is_padding: Array | None = None,
        *,
        topk: int,
        **options: Unpack[FlatOptions],
    ) -> FlatTopk:
        """The best `topk` experts by sigmoid score plus bias."""
        return self._flat("TopkSigmoid", gating_output, bias, is_padding, topk, options)

    def topk_softmax(
        self,
        gating_output: Array,
        bias: Array | None = None,
        is_padding: Array | None = None,
        *,
        topk: int,
        **options: Unpack[FlatOptions],
    ) -> FlatTopk:
        """The best `topk` experts by softmax score plus bias."""
        return self._flat("TopkSoftmax", gating_output, bias, is_padding, topk, options)

    def topk_sqrt_softplus(
        self,
        gating_output: Array,
        bias: Array | None = None,
        is_padding: Array | None = None,
        *,
        topk: int,
        **options: Unpack[FlatOptions],
    ) -> FlatTopk:
        """The best `topk` experts by square-root softplus score plus bias (DeepSeek-V4)."""
        return self._flat("TopkSqrtSoftplus", gating_output, bias, is_padding, topk, options)

    def topk_hash(
        self,
        gating_output: Array,
        input_ids: Array,
        tid2eid: Array,
        is_padding: Array | None = None,
        **options: Unpack[TopkOptions],
    ) -> Topk:
        """Each token's experts from a table (DeepSeek-V4's hash layers)."""
        arrays = {
            "gating_output": gating_output,
            "input_ids": input_ids,
            "tid2eid": tid2eid,
            "is_padding": is_padding,
        }
        return self._run("TopkHash", Topk, {**arrays, "ids_dtype": None, **options})

    def balanced(
        self,
        *,
        num_tokens: int,
        num_experts: int,
        topk: int,
        ep_size: int,
        ep_rank: int = 0,
        topn_per_rank: int = 0,
        ids_dtype: Any = None,
        like: Array | None = None,
        **options: Unpack[Options],
    ) -> Topk:
        """Forced balanced routing, as afd-plugin's. Gives arrays like `like`, or else NumPy's."""
        parameters = {
            "num_tokens": num_tokens,
            "num_experts": num_experts,
            "topk": topk,
            "ep_size": ep_size,
            "ep_rank": ep_rank,
            "topn_per_rank": topn_per_rank,
            "ids_dtype": ids_dtype,
            **options,
        }
        return self._run("Balanced", Topk, {**parameters, "like": like})

    def map_experts(
        self,
        topk_ids: Array,
        logical_to_physical_map: Array,
        logical_replica_count: Array,
        is_padding: Array | None = None,
        *,
        num_physical_experts: int,
        replica_choice: str = "hash",
        ep_size: int = 0,
        **options: Unpack[Options],
    ) -> MappedExperts:
        """Logical to physical experts (EPLB), and this call's routes to each."""
        arrays = {
            "topk_ids": topk_ids,
            "logical_to_physical_map": logical_to_physical_map,
            "logical_replica_count": logical_replica_count,
            "is_padding": is_padding,
        }
        parameters = {
            "num_physical_experts": num_physical_experts,
            "replica_choice": replica_choice,
            "ep_size": ep_size,
            **options,
        }
        return self._run("MapExperts", MappedExperts, arrays | parameters)

    def rebalance(
        self,
        load: Array,
        *,
        num_physical_experts: int,
        ep_size: int,
        current: Array | None = None,
        max_moves: int | None = None,
        num_nodes: int = 1,
        num_expert_group: int = 1,
    ) -> Placement:
        """Places each layer's experts for a `load` of [layers, experts]. See docs/balancing.md.

        From `current`, a physical_to_logical_map, it moves few of them, and in all layers together
        at most `max_moves`.
        """
        if isinstance(max_moves, numbers.Real) and max_moves < 0:
            raise ValueError(f"max_moves must be at least 0, or None, got {max_moves}")
        arguments = {
            "load": as_numbers("load", load),
            "current": None if current is None else as_numbers("current", current),
            "num_physical_experts": num_physical_experts,
            "ep_size": ep_size,
            "max_moves": max_moves,
            "num_nodes": num_nodes,
            "num_expert_group": num_expert_group,
        }
        placement = Placement(**self._execute("Rebalance", arguments))
        slots = placement.logical_to_physical_map
        shape = (*placement.logical_replica_count.shape, slots.shape[1])
        return placement._replace(logical_to_physical_map=slots.reshape(shape))

    def append_shared_experts(
        self,
        topk_weights: Array,
        topk_ids: Array,
        is_padding: Array | None = None,
        *,
        num_experts: int,
        num_shared_experts: int = 1,
        shared_weight: float = 1.0,
        shared_per_rank: bool = False,
        ep_size: int = 0,
        ep_rank: int = 0,
        **options: Unpack[Options],
    ) -> Topk:
        """Adds columns for shared experts."""
        arrays = {"topk_weights": topk_weights, "topk_ids": topk_ids, "is_padding": is_padding}
        parameters = {
            "num_experts": num_experts,
            "num_shared_experts": num_shared_experts,
            "shared_weight": shared_weight,
            "shared_per_rank": shared_per_rank,
            "ep_size": ep_size,
            "ep_rank": ep_rank,
            **options,
        }
        return self._run("AppendSharedExperts", Topk, arrays | parameters)

    def dispatch_layout(
        self, topk_ids: Array, *, num_experts: int, ep_size: int, **options: Unpack[Options]
    ) -> DispatchLayout:
        """DeepEP's get_dispatch_layout."""
        parameters = {"num_experts": num_experts, "ep_size": ep_size, **options}
        return self._run("DispatchLayout", DispatchLayout, {"topk_ids": topk_ids, **parameters})

    def dispatch_plan(
        self,
        topk_ids: Array,
        topk_weights: Array,
        *,
        ffn_size: int,
        expert_per_rank: int,
        **options: Unpack[Options],
    ) -> DispatchPlan:
        """afd-plugin's plan_dispatch."""
        arrays = {"topk_ids": topk_ids, "topk_weights": topk_weights}
        parameters = {"ffn_size": ffn_size, "expert_per_rank": expert_per_rank, **options}
        return self._run("DispatchPlan", DispatchPlan, arrays | parameters)

    def align_block_size(
        self,
        topk_ids: Array,
        expert_map: Array | None = None,
        *,
        num_experts: int,
        block_size: int,
        map_after: bool = False,
        **options: Unpack[Options],
    ) -> Alignment:
        """Lists each expert's routes in ascending order, padded to whole blocks."""
        arrays = {"topk_ids": topk_ids, "expert_map": expert_map}
        parameters = {
            "num_experts": num_experts,
            "block_size": block_size,
            "map_after": map_after,
            **options,
        }
        return self._run("AlignBlockSize", Alignment, arrays | parameters)

    def quantize(
        self, hidden_states: Array, group_size: int = 128, **options: Unpack[ScaleOptions]
    ) -> Quantized:
        """FP8 E4M3, with a float32 scale for each group of columns or, with 0, for each token."""
        arguments = {"hidden_states": hidden_states, "group_size": group_size, **options}
        return self._run("Quantize", Quantized, arguments)

    def permute(
        self,
        hidden_states: Array | None,
        topk_ids: Array,
        *,
        num_experts: int,
        block_size: int,
        group_size: int | None = None,
        **options: Unpack[PermuteOptions],
    ) -> Permuted:
        """Copies each token to a row for each of its routes. With `group_size` it quantises too."""
        if isinstance(group_size, numbers.Real) and group_size < 0:
            raise ValueError(f"group_size must be at least 0, or None, got {group_size}")
        arrays = {"hidden_states": hidden_states, "topk_ids": topk_ids}
        sizes = {"num_experts": num_experts, "block_size": block_size, "group_size": group_size}
        return self._run("Permute", Permuted, {**arrays, **sizes, **options})

    def combine(
        self,
        rows: Array,
        weights: Array | None = None,
        row_of_route: Array | None = None,
        shared: Array | None = None,
        scale: float = 1.0,
        *,
        topk_ids: Array | None = None,
        expert_map: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        """For each token, `scale` times the weighted sum of its routes' rows, plus `shared`.

        Without `row_of_route`, `rows` is [tokens, topk, hidden].
        """
        shape, topk = tuple(getattr(rows, "shape", ())), 0
        if row_of_route is None and shape:
            if len(shape) != 3:
                raise ValueError(
                    f"rows must be [tokens, topk, hidden] without row_of_route, got {list(shape)}"
                )
            rows, topk = rows.reshape(shape[0] * shape[1], shape[2]), shape[1]
        arguments = {
            "rows": rows,
            "weights": weights,
            "row_of_route": row_of_route,
            "shared": shared,
            "topk_ids": topk_ids,
            "expert_map": expert_map,
            "topk": topk,
            "scale": scale,
            "out": {"hidden_states": out},
        }
        return self._execute("Combine", arguments)["hidden_states"]

    def route(
        self,
        config: RouterConfig,
        logits: Array | None = None,
        bias: Array | None = None,
        *,
        out: Routes | Out = None,
        **options: Unpack[RouteOptions],
    ) -> Routes:
        """A layer's whole routing: selection as `config` says, then the stages asked for.

        With `gate_weight` it starts from `hidden_states`, in place of the logits.
        """
        arguments = {
            "config": config_fields(config),
            "logits": logits,
            "bias": bias,
            "ids_dtype": None,
            **options,
        }
        return run_route(functools.partial(self._execute, "Route"), arguments, out)

    def plan(
        self,
        config: RouterConfig,
        bias: Array | None = None,
        *,
        dtype: Any = None,
        **stages: Unpack[Stages],
    ) -> Plan:
        """Checks a `route` once and copies its constants.

        `dtype` is that of its logits, by default float32. With `gate_weight` it is that of its
        hidden states, by default the weight's.
        """
        return Plan(
            self._native.plan({"config": config_fields(config), "bias": bias, **stages}, dtype)
        )

    def lane(
        self,
        plans: Sequence[Plan],
        *,
        max_tokens: int,
        device: Any = "cpu",
        timeout_ms: float = 5.0,
        on_timeout: str = "local",
        sources: int = 0,
        pinned: bool = False,
        hidden_size: int | None = None,
        hidden_dtype: Any = "bfloat16",
        reply_timeout_ms: float = 10_000.0,
        source_timeout_ms: float = 10_000.0,
        on_missing: str = "raise",
    ) -> Lane:
        """Opens a way to run `plans` in the server without an RPC. See docs/lanes.md.

        A step that the server does not answer in time is computed here or, if `on_timeout` is
        "invalid", gets ids -1. With `sources` it is a merged lane, and `max_tokens` is each one's.
        It waits `source_timeout_ms` for them. A step that lacks one then fails, unless `on_missing`
        is "skip". With `hidden_size` too it is an exchange, whose owner always goes on, and whose
        sources wait `reply_timeout_ms` for a reply.
        """
        return open_lane(
            self._native,
            plans,
            device,
            max_tokens=max_tokens,
            timeout_ms=timeout_ms,
            on_timeout=on_timeout,
            sources=sources,
            pinned=bool(pinned),
            hidden_size=hidden_size,
            hidden_dtype=hidden_dtype,
            reply_timeout_ms=reply_timeout_ms,
            source_timeout_ms=source_timeout_ms,
            on_missing=on_missing,
        )

    def join(self, ticket: str) -> Source:
        """Becomes the source of a merged lane that `ticket` is for."""
        return Source(self._native, ticket)


def connect(
    address: str | None = None,
    *,
    timeout: float | None = 30.0,
    device_uuid: str | None = None,
    tls: Tls | None = None,
    model: str = "",
) -> Router:
    """A router that calls the server at "unix:PATH" or "HOST:PORT", or else at the default socket.

    `timeout` is how many seconds each call may wait for the server, or None for no limit.
    `device_uuid` chooses the server's device for calls that have no array on one of its GPUs.
    `model` is the name under which the server counts this router's load.
    """
    if not isinstance(model, str):
        raise ValueError(f"model must be a string, got {model!r}")
    if not isinstance(address, str | None):
        raise ValueError(f"address must be unix:PATH or HOST:PORT, got {address!r}")
    if not isinstance(device_uuid, str | None):
        raise ValueError(f"device_uuid must be a string, got {device_uuid!r}")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"timeout must be positive, in seconds, or None, got {timeout!r}")
    seconds = math.inf if timeout is None else float(timeout)
    return Router(_native.connect(address or "", seconds, device_uuid or "", tls_files(tls), model))
