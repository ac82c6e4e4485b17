"""The torch ops' outputs without their values, for torch.compile. Sizes may be symbolic."""

from typing import Any

import torch
from torch import Tensor

from .._api.results import Alignment

_Tensors = tuple[Tensor, ...]


def ints(like: Tensor, *shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def chosen(like: Tensor, topk: int) -> _Tensors:
    rows = like.shape[0]
    return like.new_empty((rows, topk), dtype=torch.float32), ints(like, rows, topk)


def flat_topk(gating_output: Tensor, topk: int, **_: Any) -> _Tensors:
    return (*chosen(gating_output, topk), ints(gating_output, gating_output.shape[0], topk))


def alignment(topk_ids: Tensor, num_experts: int, block_size: int, **_: Any) -> _Tensors:
    slots = topk_ids.numel() + torch.sym_min(topk_ids.numel(), num_experts) * (block_size - 1)
    return tuple(
        ints(topk_ids, size) for size in (slots, (slots + block_size - 1) // block_size, 1)
    )


def appended(topk_weights: Tensor, topk_ids: Tensor, num_shared_experts: int, **_: Any) -> _Tensors:
    shape = (topk_ids.shape[0], topk_ids.shape[1] + num_shared_experts)
    return topk_weights.new_empty(shape), topk_ids.new_empty(shape)


def dispatch_layout(topk_ids: Tensor, num_experts: int, ep_size: int, **_: Any) -> _Tensors:
    sizes = (ep_size, ep_size // 8 if ep_size > 8 else 0, num_experts)
    in_rank = topk_ids.new_empty((topk_ids.shape[0], ep_size), dtype=torch.bool)
    return (*(ints(topk_ids, size) for size in sizes), in_rank)


def dispatch_plan(
    topk_ids: Tensor, topk_weights: Tensor, ffn_size: int, expert_per_rank: int, **_: Any
) -> _Tensors:
    sizes = (ffn_size * expert_per_rank, ffn_size, ffn_size, topk_ids.numel())
    return (*(ints(topk_ids, size) for size in sizes), topk_weights.new_empty(topk_ids.numel()))


def gate(hidden_states: Tensor, gate_weight: Tensor, **_: Any) -> Tensor:
    shape = (hidden_states.shape[0], gate_weight.shape[0])
    return hidden_states.new_empty(shape, dtype=torch.float32)


def route(logits: Tensor | None, topk: int, block_size: int, **others: Any) -> _Tensors:
    logits = gate(**others) if logits is None else logits
    weights, ids = chosen(logits, topk + others.get("num_shared_logits", 0))
    if block_size == 0:
        return weights, ids, *(ints(ids, 0) for _ in Alignment._fields)
    return weights, ids, *alignment(ids, logits.shape[1], block_size)


def _rows(
    states: Tensor, count: Any, groups: Any, dtype: torch.dtype, transposed: bool
) -> _Tensors:
    rows = states.new_empty((count, states.shape[1]), dtype=dtype)
    shape = (groups, (count + 3) // 4 * 4) if transposed else (count, groups)
    return rows, states.new_empty(shape, dtype=torch.float32) if groups else ints(states, 0)


def quantized(
    hidden_states: Tensor, group_size: int, transposed_scales: bool, **others: Any
) -> _Tensors:
    groups = hidden_states.shape[1] // group_size if group_size else 1
    count = others.get("count", hidden_states.shape[0])
    return _rows(hidden_states, count, groups, torch.float8_e4m3fn, transposed_scales)


def permuted(topk_ids: Tensor, block_size: int, **given: Any) -> _Tensors:
    experts = given["num_local_experts"] or given["num_experts"]
    count = alignment(topk_ids, experts, block_size)[1].shape[0] * block_size
    states, scales = given["hidden_states"], given["scales"]
    if states is None:
        rows: _Tensors = (ints(topk_ids, 0), ints(topk_ids, 0))
    elif given["group_size"] >= 0:
        rows = quantized(**given, count=count)
    else:
        groups = 0 if scales is None else scales.shape[1]
        rows = _rows(states, count, groups, states.dtype, given["transposed_scales"])
    return *rows, ints(topk_ids, *topk_ids.shape), ints(topk_ids, count), ints(topk_ids, experts)


def combined(rows: Tensor, topk: int, **others: Any) -> Tensor:
    by_route = [
        each
        for name in ("row_of_route", "weights", "topk_ids")
        if (each := others[name]) is not None
    ]
    return rows.new_empty(
        (by_route[0].shape[0] if by_route else rows.shape[0] // topk, rows.shape[1])
    )
