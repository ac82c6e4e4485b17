"""The operators as PyTorch custom ops, which importing this puts in torch.ops.moeroute.

They run in this process, and take a Router's arguments. See docs/pytorch.md.
"""

import re
from typing import Any

import torch
from torch import Tensor

from . import _gradients
from ._results import Alignment, DispatchLayout, DispatchPlan, FlatTopk, MappedExperts, Topk
from ._torch_library import define as _define

__all__ = [
    "align_block_size",
    "append_shared_experts",
    "balanced",
    "dispatch_layout",
    "dispatch_plan",
    "gate",
    "grouped_topk",
    "map_experts",
    "route",
    "topk_hash",
    "topk_sigmoid",
    "topk_softmax",
    "topk_sqrt_softplus",
]

_Tensors = tuple[Tensor, ...]
_ROWS = "Tensor? live_rows=None"
_MASKS = f"Tensor? is_padding=None, {_ROWS}"
_WEIGHTS = "bool renormalize=False, float routed_scaling_factor=1.0"


def _ints(like: Tensor, *shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _topk(like: Tensor, topk: int) -> _Tensors:
    rows = like.shape[0]
    return like.new_empty((rows, topk), dtype=torch.float32), _ints(like, rows, topk)


def _flat(gating_output: Tensor, topk: int, **_: Any) -> _Tensors:
    return (*_topk(gating_output, topk), _ints(gating_output, gating_output.shape[0], topk))


def _alignment(topk_ids: Tensor, num_experts: int, block_size: int, **_: Any) -> _Tensors:
    slots = topk_ids.numel() + torch.sym_min(topk_ids.numel(), num_experts) * (block_size - 1)
    return tuple(
        _ints(topk_ids, size) for size in (slots, (slots + block_size - 1) // block_size, 1)
    )


def _appended(
    topk_weights: Tensor, topk_ids: Tensor, num_shared_experts: int, **_: Any
) -> _Tensors:
    shape = (topk_ids.shape[0], topk_ids.shape[1] + num_shared_experts)
    return topk_weights.new_empty(shape), topk_ids.new_empty(shape)


def _layout(topk_ids: Tensor, num_experts: int, ep_size: int, **_: Any) -> _Tensors:
    sizes = (ep_size, ep_size // 8 if ep_size > 8 else 0, num_experts)
    in_rank = topk_ids.new_empty((topk_ids.shape[0], ep_size), dtype=torch.bool)
    return (*(_ints(topk_ids, size) for size in sizes), in_rank)


def _plan(
    topk_ids: Tensor, topk_weights: Tensor, ffn_size: int, expert_per_rank: int, **_: Any
) -> _Tensors:
    sizes = (ffn_size * expert_per_rank, ffn_size, ffn_size, topk_ids.numel())
    return (*(_ints(topk_ids, size) for size in sizes), topk_weights.new_empty(topk_ids.numel()))


def _logits(hidden_states: Tensor, gate_weight: Tensor, **_: Any) -> Tensor:
    shape = (hidden_states.shape[0], gate_weight.shape[0])
    return hidden_states.new_empty(shape, dtype=torch.float32)


def _routes(logits: Tensor | None, topk: int, block_size: int, **others: Any) -> _Tensors:
    logits = _logits(**others) if logits is None else logits
    weights, ids = _topk(logits, topk + others.get("num_shared_logits", 0))
    if block_size == 0:
        return weights, ids, *(_ints(ids, 0) for _ in Alignment._fields)
    return weights, ids, *_alignment(ids, logits.shape[1], block_size)


gate = _define(
    "gate",
    "Gate",
    "Tensor hidden_states, Tensor gate_weight, Tensor? gate_bias=None",
    ("logits",),
    _logits,
    _gradients.logits,
)
grouped_topk = _define(
    "grouped_topk",
    "GroupedTopk",
    f"Tensor scores, Tensor? bias=None, {_MASKS}, *, int num_expert_group, int topk_group, "
    f"int topk, {_WEIGHTS}, str? scoring_func=None, str? group_score=None, str? precision=None",
    Topk._fields,
    lambda scores, topk, **_: _topk(scores, topk),
    _gradients.selection("none"),
)
topk_sigmoid, topk_softmax, topk_sqrt_softplus = (
    _define(
        name,
        name.title().replace("_", ""),
        f"Tensor gating_output, Tensor? bias=None, {_MASKS}, *, int topk, {_WEIGHTS}, "
        "bool select_on_logits=False",
        FlatTopk._fields,
        _flat,
        _gradients.selection(name.removeprefix("topk_").replace("_", "")),
    )
    for name in ("topk_sigmoid", "topk_softmax", "topk_sqrt_softplus")
)
topk_hash = _define(
    "topk_hash",
    "TopkHash",
    f"Tensor gating_output, Tensor input_ids, Tensor tid2eid, {_MASKS}, *, {_WEIGHTS}",
    Topk._fields,
    lambda gating_output, tid2eid, **_: _topk(gating_output, tid2eid.shape[1]),
    _gradients.selection("sqrtsoftplus"),
)
balanced = _define(
    "balanced",
    "Balanced",
    f"Tensor like, {_ROWS}, *, int num_experts, int topk, int ep_size, int ep_rank=0, "
    "int topn_per_rank=0",
    Topk._fields,
    lambda like, topk, **_: _topk(like, topk),
    fields={"like": ""},
    derived=[("num_tokens", 0, 0)],
)
map_experts = _define(
    "map_experts",
    "MapExperts",
    f"Tensor topk_ids, Tensor logical_to_physical_map, Tensor logical_replica_count, {_MASKS}, *, "
    "int num_physical_experts, str? replica_choice=None, int ep_size=0",
    MappedExperts._fields,
    lambda topk_ids, num_physical_experts, **_: (
        topk_ids.new_empty(topk_ids.shape),
        _ints(topk_ids, num_physical_experts),
    ),
)
append_shared_experts = _define(
    "append_shared_experts",
    "AppendSharedExperts",
    f"Tensor topk_weights, Tensor topk_ids, {_MASKS}, *, int num_experts, "
    "int num_shared_experts=1, float shared_weight=1.0, bool shared_per_rank=False, "
    "int ep_size=0, int ep_rank=0",
    Topk._fields,
    _appended,
    _gradients.appended,
)
dispatch_layout = _define(
    "dispatch_layout",
    "DispatchLayout",
    f"Tensor topk_ids, {_ROWS}, *, int num_experts, int ep_size",
    DispatchLayout._fields,
    _layout,
)
dispatch_plan = _define(
    "dispatch_plan",
    "DispatchPlan",
    f"Tensor topk_ids, Tensor topk_weights, {_ROWS}, *, int ffn_size, int expert_per_rank",
    DispatchPlan._fields,
    _plan,
    _gradients.dispatched,
)
align_block_size = _define(
    "align_block_size",
    "AlignBlockSize",
    f"Tensor topk_ids, Tensor? expert_map=None, {_ROWS}, *, int num_experts, int block_size, "
    "bool map_after=False",
    Alignment._fields,
    _alignment,
)
_CONFIG = (
    f"int topk, int num_expert_group=1, int topk_group=1, {_WEIGHTS}, str? scoring_func=None, "
    "str? group_score=None, bool select_on_logits=False"
)


def _define_route(name: str, arrays: str, config: str, formula: _gradients.Formula | None) -> Any:
    return _define(
        name,
        "Route",
        f"Tensor? logits=None, Tensor? bias=None, {_MASKS}, Tensor? expert_map=None, "
        f"Tensor? hidden_states=None, Tensor? gate_weight=None, Tensor? gate_bias=None, {arrays}*, "
        f"{config}, int block_size=0, bool map_after=False",
        Topk._fields + Alignment._fields,
        _routes,
        formula,
        fields={name: f"config.{name}" for name in re.findall(r" (\w+)[=,]", config)},
        derived=[("config.num_experts", 0, 1), ("config.num_experts", 6, 0)],
    )


route = _define_route(
    "route",
    "Tensor? expert_scale=None, Tensor? replay_ids=None, ",
    f"{_CONFIG}, float renormalize_epsilon=0.0, float renormalize_floor=0.0, str? rule=None, "
    "float jitter=0.0, int num_shared_logits=0",
    _gradients.selection("softmax"),
)
# For the vLLM plugin, which calls it outside inference mode. A gradient costs the host time there.
_inference_route = _define_route("_inference_route", "", _CONFIG, None)
