"""`moeroute balance`."""

import argparse
from pathlib import Path

import numpy as np

from . import _files, _saving, local
from ._activity import Activity
from ._files import Array
from ._results import Placement
from ._tls import Tls

_SLOTS = "physical_to_logical_map"


def _balance_of(load: Array, slots: Array, slots_a_rank: int) -> list[str]:
    """Each layer's and their mean, or dashes if the ranks were of another size."""
    if slots.shape[1] % slots_a_rank:
        return ["-"] * (len(load) + 1)
    balances = []
    for routes, own in zip(load.astype(np.float64), slots.astype(np.int64) + 1, strict=True):
        shares = np.append(0, routes)[own] / np.bincount(own)[own]
        ranks = shares.reshape(-1, slots_a_rank).sum(1)
        balances.append(ranks.mean() / ranks.max() if ranks.any() else 1)
    return [f"{each:.3f}" for each in (*balances, np.mean(balances))]


def _save(path: Path, placement: Placement) -> None:
    maps = {name: getattr(placement, name).astype(np.int64) for name in placement._fields[:3]}
    if path.suffix.lower() == ".json":
        _saving.save_json(path, {_SLOTS: maps[_SLOTS]})  # SGLang refuses any other key.
    else:
        _saving.save(path, maps)


def _from_server(given: argparse.Namespace, tls: Tls | None) -> tuple[Array, Array, int]:
    """Its recent load, its placement, and its ranks or 0."""
    layers = Activity.read(given.server, tls, given.experts).in_order()
    if len(sizes := sorted({(len(each.recent), len(each.slots)) for each in layers})) > 1:
        raise ValueError(f"the layers must have the same experts and slots, got {sizes}")
    load, slots = ([getattr(each, name) for each in layers] for name in ("recent", "slots"))
    return np.array(load), np.array(slots), len(layers[-1].ranks)


def run(given: argparse.Namespace, tls: Tls | None) -> None:
    _saving.refuse_own_input(given.out, {"--load": given.load, "--current": given.current})
    if given.load is None:
        load, served, ranks = _from_server(given, tls)
    elif given.server is None:
        load, served, ranks = _files.load_layers("--load", given.load, "load"), None, 0
    else:
        raise ValueError(f"--server must not be given with --load, got {given.server!r}")
    if given.ep_size is None and not ranks:
        raise ValueError("--ep-size must be given, unless a server's routes have one, got nothing")
    ep_size = ranks if given.ep_size is None else given.ep_size
    current = served
    if given.current is not None:
        current = _files.load_layers("--current", given.current, _SLOTS)
    slots = given.num_physical_experts
    if slots is None:
        slots = (load if current is None else current).shape[1]
    elif given.current is None and served is not None:
        # With ranks of another size the engine has to start anew.
        current = served if slots * (ranks or ep_size) == served.shape[1] * ep_size else None
    placement = local().rebalance(
        load,
        num_physical_experts=slots,
        ep_size=ep_size,
        current=current,
        max_moves=given.max_moves,
        num_nodes=given.num_nodes,
        num_expert_group=given.num_expert_group,
    )
    if given.out is not None:
        _save(given.out, placement)

    if current is None:  # As the engines start.
        current = np.tile(np.arange(slots) % load.shape[1], (len(load), 1))
    print("layer  before  after   moves")
    for row in zip(
        (*range(len(load)), "all"),
        _balance_of(load, current, slots // ep_size),
        (*placement.balance, placement.balance.mean()),
        (*placement.moves, placement.moves.sum()),
        strict=True,
    ):
        print("{:>5} {:>7} {:6.3f} {:7}".format(*row))
    print(f"{placement.moves.mean() / slots:.1%} of the slots get an expert from another rank")
