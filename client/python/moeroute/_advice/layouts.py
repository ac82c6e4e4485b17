"""Placements as [layers, ranks, a rank's slots], with -1 for an empty slot."""

import numpy as np

from .._files.reading import Array


def in_order(layers: int, experts: int) -> Array:
    return np.tile(np.arange(experts), (layers, 1))


def by_rank(slots: Array, ranks: int) -> Array:
    """Each rank has a run of a layer's slots. If they are uneven, the first have one more."""
    runs = np.array_split(slots, ranks, axis=1)
    layout = np.full((len(slots), ranks, runs[0].shape[1]), -1)
    for rank, run in enumerate(runs):
        layout[:, rank, : run.shape[1]] = run
    return layout


def resized(layout: Array, ranks: int, size: int) -> Array:
    """What other ranks, of another size, could keep of it, as [layers, slots]."""
    kept = layout[:, :ranks, :size]
    room = (0, 0), (0, ranks - kept.shape[1]), (0, size - kept.shape[2])
    return np.pad(kept, room, constant_values=-1).reshape(len(layout), -1)


def shares(load: Array, layout: Array) -> Array:
    """Each slot's part of a load of [layers, experts]. Replicas share their expert's evenly."""
    slots = layout.reshape(len(layout), -1) + 1
    own = [
        np.append(0, row)[each] / np.bincount(each)[each]
        for row, each in zip(load, slots, strict=True)
    ]
    return np.reshape(own, layout.shape)


def balance(load: Array, layout: Array) -> Array:
    """Each layer's mean rank's load over its busiest's."""
    ranks = shares(load, layout).sum(2)
    ratios: Array = np.divide(
        ranks.mean(1), ranks.max(1), out=np.ones(len(ranks)), where=ranks.any(1)
    )
    return ratios


def moves(old: Array, new: Array) -> Array:
    """Each layer's slots whose expert their rank did not have."""
    layers, ranks, _ = new.shape
    had = np.zeros((layers, max(ranks, old.shape[1]), max(old.max(), new.max()) + 2), bool)
    np.put_along_axis(had[:, : old.shape[1]], old + 1, True, axis=2)
    counts: Array = (~np.take_along_axis(had[:, :ranks], new + 1, axis=2)).sum((1, 2))
    return counts
