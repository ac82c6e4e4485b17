"""Plans on one part of a load, and times batches that are drawn from another."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .. import local
from .._files.loads import Load
from .._files.models import Model
from .._files.reading import Array
from . import layouts
from .costs import Costs

_BATCHES = 2048  # For each choice, over all the layers.
_SPARE_ON_A_RANK = (0, 1, 2, 4, 8)
_MOST_SLOTS = 4096
_LAYERS_A_PLAN = 64  # So that the planner's limit on slots is never met.


class Parts(NamedTuple):
    """Of the layers that have routes."""

    to_plan: Array
    to_test: Array

    @staticmethod
    def of(load: Load, layers: Array) -> "Parts":
        """By time if the load tells, and else at random. Shares cannot be parted."""
        counts = load.counts[layers]
        if load.earlier is not None:
            first = load.earlier[layers]
        elif load.is_counted and counts.max() < 2**53:
            first = np.random.default_rng(0).binomial(counts.astype(np.int64), 0.5).astype(float)
        else:
            return Parts(counts, counts)
        return Parts(
            *(
                np.where(each.any(1, keepdims=True), each, counts)
                for each in (first, counts - first)
            )
        )


class Choice(NamedTuple):
    ep_size: int
    placed: bool
    spare: int


@dataclasses.dataclass
class Row:
    ep_size: int
    tokens: int
    placed: bool
    spare: int
    microseconds: float
    gibibytes: float  # Of the spare slots, on each rank.
    best: bool = False

    @property
    def choice(self) -> Choice:
        return Choice(self.ep_size, self.placed, self.spare)

    @property
    def name(self) -> str:
        return (
            f"placed, {self.spare} spare" if self.spare else "placed" if self.placed else "in order"
        )


class Drift(NamedTuple):
    """Microseconds on each load: with a placement of its own, and with that of the one before."""

    ep_size: int
    tokens: int
    spare: int
    in_order: float
    fresh: float
    stale: float

    @property
    def rebalancing_pays(self) -> bool:
        return min(self.stale, self.in_order) > 1.03 * self.fresh


def choices(experts: int, ep_size: int) -> list[Choice]:
    """A placement has as many slots on each rank, and at most twice as many as experts."""
    sizes = [-(-experts // ep_size) + more for more in _SPARE_ON_A_RANK]
    most = min(max(2 * experts, ep_size * sizes[0]), _MOST_SLOTS)
    placed = [
        Choice(ep_size, True, ep_size * each - experts) for each in sizes if ep_size * each <= most
    ]
    return [Choice(ep_size, False, 0), *placed * (ep_size > 1)]


def layout_for(choice: Choice, load: Array) -> Array:
    slots = layouts.in_order(*load.shape)
    if choice.placed:
        sizes = {"num_physical_experts": load.shape[1] + choice.spare, "ep_size": choice.ep_size}
        parts = np.split(load, range(_LAYERS_A_PLAN, len(load), _LAYERS_A_PLAN))
        slots = np.concatenate([local().rebalance(each, **sizes)[0] for each in parts])
    return layouts.by_rank(slots, choice.ep_size)


def simulate(layout: Array, load: Array, topk: int, tokens: int, costs: Costs) -> float:
    """A layer's mean time. A token takes an expert as often as the load's tokens did."""
    chances = layouts.shares(np.minimum(topk * load / load.sum(1, keepdims=True), 1), layout)
    batches = -(-_BATCHES // len(layout))
    routes = np.random.default_rng(0).binomial(tokens, chances, (batches, *chances.shape))
    return float(costs.microseconds(routes).max(-1).mean())


@dataclasses.dataclass
class Advice:
    rows: list[Row]
    drifts: list[Drift]

    def cells(self) -> list[list[Row]]:
        """The rows of each rank count and batch size, from the simplest choice on."""
        cells: dict[tuple[int, int], list[Row]] = {}
        for row in self.rows:
            cells.setdefault((row.ep_size, row.tokens), []).append(row)
        return list(cells.values())


def _drift(cell: list[Row], parts: Sequence[Parts], topk: int, costs: Costs) -> Drift:
    row = min(cell[1:], key=lambda each: each.microseconds)
    placed = [layout_for(row.choice, each.to_plan) for each in parts]
    unplaced = [layout_for(cell[0].choice, parts[0].to_plan)] * len(parts)

    def mean(used: list[Array]) -> float:
        pairs = zip(used, parts, strict=True)
        times = [simulate(layout, each.to_test, topk, row.tokens, costs) for layout, each in pairs]
        return round(float(np.mean(times)), 1)

    return Drift(
        row.ep_size,
        row.tokens,
        row.spare,
        mean(unplaced),
        mean(placed),
        mean(placed[-1:] + placed[:-1]),
    )


def split(loads: Sequence[Load]) -> tuple[list[Parts], Parts]:
    """Each load's parts, and their sums."""
    layers = np.flatnonzero(np.all([each.counts.any(1) for each in loads], 0))
    if not len(layers):
        raise ValueError("the loads must have routes in the same layers, got none in common")
    parts = [Parts.of(each, layers) for each in loads]
    return parts, Parts(*np.sum(parts, 0))


def advise(
    loads: Sequence[Load],
    model: Model,
    costs: Costs,
    ep_sizes: Sequence[int],
    batches: Sequence[int],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Advice:
    parts, whole = split(loads)
    every = [each for ep_size in ep_sizes for each in choices(model.experts, ep_size)]
    advice = Advice([], [])
    drifting = len(batches) * sum(each > 1 for each in ep_sizes) * (len(loads) > 1)
    for done, choice in enumerate(every):
        progress(done, len(every) + drifting)
        layout = layout_for(choice, whole.to_plan)
        memory = choice.spare / choice.ep_size * model.expert_bytes * len(model.moe_layers) / 2**30
        for tokens in batches:
            time = round(simulate(layout, whole.to_test, model.topk, tokens, costs), 1)
            advice.rows.append(Row(choice.ep_size, tokens, *choice[1:], time, round(memory, 2)))
    advice.rows.sort(key=lambda row: (row.ep_size, row.tokens))
    for cell in advice.cells():
        min(cell, key=lambda row: row.microseconds).best = True
        if drifting and len(cell) > 1:
            progress(len(every) + len(advice.drifts), len(every) + drifting)
            advice.drifts.append(_drift(cell, parts, model.topk, costs))
    return advice
