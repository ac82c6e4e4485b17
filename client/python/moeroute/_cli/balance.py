"""`moeroute balance`."""

import argparse
from pathlib import Path

import numpy as np

from .. import local
from .._files import placements, reading, writing
from .._files.reading import Array
from . import server_flags
from .activity import Activity

HELP = "plan a placement of experts from their load"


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


def _from_server(given: argparse.Namespace) -> tuple[Array, Array, int]:
    """Its recent load, its placement, and its ranks or 0."""
    layers = Activity.read(given.server, server_flags.tls(given), given.experts).in_order()
    if len(sizes := sorted({(len(each.recent), len(each.slots)) for each in layers})) > 1:
        raise ValueError(f"the layers must have the same experts and slots, got {sizes}")
    load, slots = ([getattr(each, name) for each in layers] for name in ("recent", "slots"))
    return np.array(load), np.array(slots), len(layers[-1].ranks)


def declare(command: argparse.ArgumentParser) -> None:
    command.epilog = "An ARRAY is as for route, or a .json file."
    command.add_argument("--load", metavar="ARRAY", help="[layers, experts]; default: a server's")
    server_flags.declare(command, "the default socket")
    command.add_argument("--experts", type=int, help="only the server's layers with so many slots")
    command.add_argument("--ep-size", type=int, help="the ranks; default: the server's routes'")
    command.add_argument(
        "--num-physical-experts",
        type=int,
        help="a layer's slots; default: as many as now, or one for each expert",
    )
    command.add_argument("--current", metavar="ARRAY", help="an earlier --out, to move little from")
    command.add_argument("--max-moves", type=int, help="in all layers together")
    command.add_argument("--num-nodes", type=int, default=1, help="each gets whole groups")
    command.add_argument("--num-expert-group", type=int, default=1)
    command.add_argument(
        "--out", type=Path, help="a .safetensors file for vLLM, or .json for SGLang"
    )


def run(given: argparse.Namespace) -> None:
    writing.refuse_own_input(given.out, {"--load": given.load, "--current": given.current})
    if given.load is None:
        load, served, ranks = _from_server(given)
    elif given.server is None:
        load, served, ranks = reading.load_layers("--load", given.load, "load"), None, 0
    else:
        raise ValueError(f"--server must not be given with --load, got {given.server!r}")
    if given.ep_size is None and not ranks:
        raise ValueError("--ep-size must be given, unless a server's routes have one, got nothing")
    ep_size = ranks if given.ep_size is None else given.ep_size
    current = served
    if given.current is not None:
        current = placements.load("--current", given.current)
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
        placements.save(given.out, placement)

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
