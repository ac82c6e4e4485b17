"""`moeroute balance`."""

import argparse
import functools
from pathlib import Path

import numpy as np

from .. import local
from .._advice import layouts
from .._files import loads, placements, reading, writing
from .._files.loads import Load
from .._files.models import Model
from .._files.reading import Array
from . import load_flags

HELP = "plan a placement of experts from their load"
_AS_GOOD = 0.001


def declare(command: argparse.ArgumentParser) -> None:
    load_flags.declare(command, needs_config=False)
    command.add_argument("--ep-size", type=int, help="the ranks; default: as many as now")
    command.add_argument(
        "--num-physical-experts",
        type=int,
        help="a layer's slots; default: as many as now, or one for each expert",
    )
    command.add_argument(
        "--current", metavar="FILE", help="the placement that you run, to move little from"
    )
    command.add_argument("--max-moves", type=int, help="in all layers together")
    command.add_argument("--num-nodes", type=int, default=1, help="each gets whole groups")
    command.add_argument("--num-expert-group", type=int, default=1)
    command.add_argument(
        "--out",
        type=Path,
        help=".npz for vLLM, .json or .pt for SGLang, .yaml for TensorRT-LLM, or .safetensors",
    )


def _current(argument: str, load: Load, model: Model | None) -> tuple[Array, int]:
    """With the load's rows, and its ranks or 0."""
    saved, (rows, experts) = placements.read("--current", argument), load.counts.shape
    with reading.refusing("--current must fit the load", argument):
        if saved.layers is None and model:
            saved = saved._replace(layers=model.layers_of_rows(len(saved.slots)))
        if len(saved.slots) == rows and not (load.numbered and saved.layers):
            return saved.slots, saved.ranks
        if saved.layers is None:
            raise ValueError(f"it has {len(saved.slots)} rows, and the load {rows}; give --config")
        slots = np.tile(np.arange(saved.slots.shape[1]) % experts, (rows, 1))
        wanted = sorted({*load.busy.tolist(), *(each for each in saved.layers if each < rows)})
        slots[wanted] = saved.rows_for(wanted)
        return slots, saved.ranks


def run(given: argparse.Namespace) -> None:
    load_flags.refuse_own_input("--out", given.out, given)
    writing.refuse_own_input("--out", given.out, [("--current", given.current)])
    if given.server and (given.load or given.routes):
        raise ValueError(
            f"--server must not be given with --load or --routes, got {given.server[0]!r}"
        )
    found, model = load_flags.read(given)
    load = loads.add(found)
    rows, experts = load.counts.shape
    now, ranks = load.slots, load.ranks
    if given.current is not None:
        now, ranks = _current(given.current, load, model)
    if given.ep_size is None and not ranks:
        raise ValueError(
            "--ep-size must be given, unless the load or --current has one, got nothing"
        )
    ep_size = ranks if given.ep_size is None else given.ep_size
    slots = given.num_physical_experts
    if slots is None:
        slots = experts if now is None else now.shape[1]
    plan = functools.partial(
        local().rebalance,
        load.counts,
        num_physical_experts=slots,
        ep_size=ep_size,
        num_nodes=given.num_nodes,
        num_expert_group=given.num_expert_group,
    )
    afresh = plan()  # It also checks the sizes.
    if not ranks:
        size = slots // ep_size
        ranks = now.shape[1] // size if now is not None and now.shape[1] % size == 0 else ep_size
    before = layouts.by_rank(layouts.in_order(rows, experts) if now is None else now, ranks)
    start = layouts.resized(before, ep_size, slots // ep_size)
    placement = plan(current=start, max_moves=given.max_moves)
    # With nothing to keep, a layer takes the better of the two.
    if given.max_moves is None and (now is None or before.shape[2] != slots // ep_size):
        keeps = placement.balance > afresh.balance - _AS_GOOD
        placement = plan(current=np.where(keeps[:, None], placement[0], afresh[0]), max_moves=0)
    if given.out is not None:
        moe_rows = model.moe_layers if model else load.busy.tolist()
        placements.save(given.out, placement, ep_size, moe_rows, load.numbered)

    busy = load.busy
    old, new = layouts.balance(load.counts, before)[busy], placement.balance[busy]
    moves = layouts.moves(before, layouts.by_rank(placement[0], ep_size))[busy]
    print("layer  before  after   moves")
    for row in (
        *zip(busy, old, new, moves, strict=True),
        ("all", old.mean(), new.mean(), moves.sum()),
    ):
        print("{:>5} {:7.3f} {:6.3f} {:7}".format(*row))
    print(f"{moves.mean() / slots:.1%} of the slots get an expert from another rank")
    print(f"The load is {load.describe()}.")
