"""For shadow mode: whether a stage's outputs mean what the engine's do. Nothing waits for a GPU."""

import torch
from torch import Tensor

from .._api.results import Alignment, Permuted, Quantized
from .ragged import Ragged


def _same_codes(ours: Tensor, theirs: Tensor) -> Tensor:
    """By row. An engine may multiply by a scale's reciprocal, and so round a tie the other way."""
    codes = [each.view(torch.uint8).short() for each in (ours, theirs)]
    return ((codes[0] - codes[1]).abs() <= 1).all(1)


def quantized(states: Tensor, ours: Quantized, theirs: Quantized) -> Tensor:
    """The same scales and values but for their last bits, in the rows that are finite."""
    same = _same_codes(ours.rows, theirs.rows)
    same &= ours.scales.isclose(theirs.scales, rtol=2**-22, atol=0).all(1)
    verdict: Tensor = (same | ~states.isfinite().all(1)).all()
    return verdict


def aligned(routes: int, size: int, ours: Alignment, theirs: Alignment) -> Tensor:
    """Each route has the same expert."""

    def experts(order: Tensor, owners: Tensor, used: Tensor) -> Tensor:
        places = torch.arange(len(order), device=order.device)
        targets = order.long().clamp(0, routes).where(places < used[0], routes)
        return owners.new_full((routes + 1,), -1).scatter(0, targets, owners[places // size])[:-1]

    return (experts(*ours) == experts(*theirs)).all()


def permuted(ours: Permuted, theirs: Permuted) -> Tensor:
    """Each route has the same values, in the same expert's rows."""
    kept = ours.row_of_route.flatten() >= 0

    def by_route(each: Permuted) -> tuple[Tensor, ...]:
        rows = each.row_of_route.flatten().where(kept, 0)
        experts = torch.searchsorted(ours.expert_ends, rows, right=True)[:, None]
        return each.rows.view(torch.uint8)[rows], each.scales.T[rows].view(torch.int32), experts

    rows, *others = zip(by_route(ours), by_route(theirs), strict=True)
    same = [_same_codes(*rows), *((a == b).all(1) for a, b in others)]
    verdict: Tensor = (torch.stack(same).all(0) | ~kept).all()
    return verdict


def ragged(ours: Ragged, theirs: Ragged) -> Tensor:
    pairs = [(ours.counts, theirs.counts), (ours.route_of_row, theirs.route_of_row)]
    for size, tiles in ours.tiles.items():
        pairs.append((tiles[: len(theirs.tiles[size])], theirs.tiles[size][: len(tiles)]))
    return torch.stack([(a == b).all() for a, b in pairs]).all()


def summed(ours: Tensor, theirs: Tensor) -> Tensor:
    """Within bfloat16's rounding of a token's largest value, if that is finite."""
    bound = 2**-7 * ours.abs().amax(1, keepdim=True)
    return ~((ours - theirs).abs() > bound).any()
