"""The torch ops' gradients. Each is that of a plain formula, with the experts held fixed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From an op's arguments, by name, and its outputs to the one of those that has a gradient.
Formula = Callable[[dict[str, Any], Sequence[Tensor]], Tensor]

# The others, such as a bias that only sways the choice, get none.
_VARIABLES = (
    "logits",
    "scores",
    "gating_output",
    "hidden_states",
    "gate_weight",
    "gate_bias",
    "expert_scale",
    "topk_weights",
    "rows",
    "weights",
    "shared",
)
_HUGE = 1e30
_SCORING = ("none", "sigmoid", "softmax", "sqrtsoftplus")


def _fell_back(op: Any, given: Mapping[str, Any]) -> Tensor | None:
    """The rows that took grouped_topk's fallback. Only their weights outlast a scale of 0."""
    if "scores" not in given and given.get("num_expert_group", 1) == 1:
        return None
    plain = {
        name: each.detach() if isinstance(each, Tensor) else each for name, each in given.items()
    }
    marks: Tensor = op(**plain | {"routed_scaling_factor": 0.0})[0][:, :1] > 0
    return marks


def register(op: Any, formula: Formula, place: int, library: torch.library.Library) -> None:
    """`place` is that of the formula's result among the outputs."""
    names = [each.name for each in op._schema.arguments if not each.kwarg_only]

    def keep(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
        given = dict(zip(names, inputs, strict=True))
        tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
        ctx.names = list(tensors)
        ctx.others = {name: each for name, each in given.items() if name not in tensors}
        ctx.others.update(keyword_only_inputs or {})
        ctx.save_for_backward(*tensors.values(), *(output[:3] if isinstance(output, tuple) else ()))

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        given = {**ctx.others, **dict(zip(ctx.names, saved, strict=False))}
        needed = [name for name, needs in zip(names, ctx.needs_input_grad, strict=False) if needs]
        variables = {name: given[name] for name in needed if name in _VARIABLES}
        if not variables:
            return (None,) * len(names)
        outputs = [each.detach() for each in saved[len(ctx.names) :]]
        with torch.autocast(gradients[place].device.type, enabled=False):
            given["fell_back"] = _fell_back(op, given)
            _, pull_back = torch.func.vjp(lambda some: formula(given | some, outputs), variables)[
                :2
            ]
            (found,) = pull_back(gradients[place])
        return tuple(map(found.get, names))

    torch.library.register_autograd(op, backward, setup_context=keep, lib=library)


def logits(given: dict[str, Any], _: Sequence[Tensor] = ()) -> Tensor:
    product: Tensor = given["hidden_states"].float() @ given["gate_weight"].float().T
    return product if given["gate_bias"] is None else product + given["gate_bias"].float()


def _mixed(row: Tensor, ids: Tensor, jitter: float) -> Tensor:
    own, rivals = row.gather(1, ids)[..., None], row[:, None]
    far = (own - rivals) / torch.maximum(rivals.abs(), own) > 2 * jitter
    picked = torch.arange(row.shape[1], device=row.device) == ids[..., None]
    shares = rivals.masked_fill((far | picked[:, :1]) & ~picked, -torch.inf).softmax(2)
    return shares.gather(2, ids[..., None])[..., 0]


def _weights(given: Mapping[str, Any], row: Tensor, ids: Tensor, scoring: str) -> Tensor:
    chosen, ids = ids >= 0, ids.clamp_min(0).long()
    picked = row.gather(1, ids)
    if given.get("num_shared_logits"):
        raw = functional.logsigmoid(picked).masked_fill(~chosen, -1e30).softmax(1)
    elif given.get("rule") == "sparse_mixer":
        raw = _mixed(row, ids, given["jitter"])
    elif scoring == "softmax":
        raw = row.softmax(1).gather(1, ids)
    elif scoring == "sqrtsoftplus":
        raw = functional.softplus(picked).clamp_min(1e-37).sqrt()
    else:
        raw = picked.sigmoid() if scoring == "sigmoid" else picked
    weights = torch.where(chosen, raw, 0)
    if given["renormalize"]:
        grouped = "scores" in given or given.get("num_expert_group", 1) > 1
        least = 1e-20 if grouped and given.get("rule") != "each_group" else 0
        total = weights.sum(1, keepdim=True) + max(given.get("renormalize_epsilon", 0), least)
        if floor := given.get("renormalize_floor"):
            total = total.clamp_min(floor)
        weights = weights / torch.where(total == 0, 1, total)
    if given.get("expert_scale") is not None:
        weights = weights * given["expert_scale"].flatten()[ids]
    scaled: Tensor = weights * given["routed_scaling_factor"]
    return scaled


def selection(default_scoring: str) -> Formula:
    def formula(given: dict[str, Any], outputs: Sequence[Tensor]) -> Tensor:
        name = next(name for name in _VARIABLES if given.get(name) is not None)
        scoring = given.get("scoring_func") or default_scoring
        scoring = _SCORING[scoring] if isinstance(scoring, int) else scoring
        ids, rows = outputs[1], given[name]
        # Padding, dead rows and fallbacks have other weights, and may hold what is not finite.
        counts = (ids >= 0).any(1, keepdim=True)
        if given["fell_back"] is not None:
            counts = counts & ~given["fell_back"]
        if name == "hidden_states":
            counts = counts & rows.isfinite().all(1, keepdim=True)
            rows = logits(given | {name: rows.where(counts, 0)})
        row = rows.float() * given.get("logit_scale", 1)
        if cap := given.get("logit_softcap"):
            row = (cap * torch.tanh(row.where(~row.isnan(), 0) / cap)).where(
                ~row.isnan(), torch.nan
            )
        if scoring == "softmax":  # Otherwise all its scores are 0.
            counts = counts & row.detach().amax(1, keepdim=True).isfinite()
        # A logit that is not finite has a constant score: 0, or for a sigmoid of infinity 1.
        constants = torch.where((row > 0) & (scoring == "sigmoid"), _HUGE, -_HUGE)
        row = row.where(row.isfinite(), constants).where(counts, 0)
        return torch.where(counts, _weights(given, row, ids, scoring), 0)

    return formula


def _live(given: Mapping[str, Any]) -> Tensor:
    weights: Tensor = given["topk_weights"]
    if given["live_rows"] is None:
        return torch.ones_like(weights, dtype=torch.bool)
    rows = torch.arange(weights.shape[0], device=weights.device)
    live: Tensor = (rows < given["live_rows"])[:, None]
    return live


def appended(given: dict[str, Any], _: Sequence[Tensor]) -> Tensor:
    weights = torch.where(_live(given), given["topk_weights"], 0)
    return functional.pad(weights, (0, given["num_shared_experts"]))


def dispatched(given: dict[str, Any], _: Sequence[Tensor]) -> Tensor:
    live, experts = _live(given), given["ffn_size"] * given["expert_per_rank"]
    ids = torch.where(live, given["topk_ids"].long().clamp(-1, experts), -1)
    return torch.where(live, given["topk_weights"], 0).flatten()[ids.flatten().argsort(stable=True)]


def permuted(given: dict[str, Any], outputs: Sequence[Tensor]) -> Tensor:
    if given["group_size"] >= 0 or given["scales"] is not None:
        raise RuntimeError("permute has no gradient where its rows are quantised")
    states, count, row_of_route = given["hidden_states"], len(outputs[0]), outputs[2].long()
    copies = states.repeat_interleave(row_of_route.shape[1], 0)
    rows: Tensor = states.new_zeros(count + 1, states.shape[1])
    return rows.index_add(0, row_of_route.flatten() % (count + 1), copies)[:-1]


def combined(given: dict[str, Any], _: Sequence[Tensor]) -> Tensor:
    rows, table, weights, ids = (
        given[name] for name in ("rows", "row_of_route", "weights", "topk_ids")
    )
    if table is None:
        topk = next((each.shape[1] for each in (weights, ids) if each is not None), given["topk"])
        table = torch.arange(len(rows), device=rows.device).view(-1, topk)
    table = table.long()
    kept = (table >= 0) & (table < len(rows))
    if ids is not None:
        ids, local = ids.long(), given["expert_map"]
        kept &= ids >= 0
        if local is not None:
            kept &= (ids < len(local)) & (local[ids.clamp(0, len(local) - 1)] >= 0)
    terms = torch.where(kept[..., None], rows[table.where(kept, 0)].float(), 0)
    if weights is not None:
        terms = terms * weights.where(kept, 0)[..., None]
    sums: Tensor = terms.sum(1) * given["scale"]
    return (sums if given["shared"] is None else sums + given["shared"]).to(rows.dtype)
