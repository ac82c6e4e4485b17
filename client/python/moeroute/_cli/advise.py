"""`moeroute advise`."""

import argparse
import dataclasses
import json
import math
import sys
from pathlib import Path

from .. import _native
from .._advice import page, simulation, wording
from .._advice.costs import GPUS, Costs
from .._files import writing
from . import load_flags

HELP = "say which placement and how many spare experts are quickest for a load"
_MOST_TOKENS = 1 << 20
_MOST_VALUES = 16


def declare(command: argparse.ArgumentParser) -> None:
    command.epilog = (
        "Give --load or --routes again for each time or task, to see whether rebalancing pays."
    )
    load_flags.declare(command, needs_config=True)
    command.add_argument(
        "--gpu", type=str.lower, choices=GPUS, default="h100", help="default: h100"
    )
    command.add_argument(
        "--costs",
        metavar="FIXED,READ,ROUTE",
        help="a rank's measured microseconds, in place of the GPU's",
    )
    command.add_argument(
        "--ep-size", metavar="N,...", help="rank counts; default: the load's, or 8"
    )
    command.add_argument(
        "--tokens",
        metavar="N,...",
        default="64,256,1024,4096",
        help="of a step, over all ranks; default: %(default)s",
    )
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    command.add_argument("--json", action="store_true", help="print the rows for a program")


def _sizes(flag: str, text: str, most: int) -> list[int]:
    words = [each.strip() for each in text.split(",")]
    if len(words) > _MOST_VALUES or not all(
        each.isdecimal() and 1 <= int(each) <= most for each in words
    ):
        raise ValueError(
            f"{flag} must be up to {_MOST_VALUES} whole numbers between 1 and {most}, with commas "
            f"between them, got {text!r}"
        )
    return sorted(set(map(int, words)))


def _measured(text: str) -> Costs:
    try:
        costs = Costs(*map(float, text.split(",")))
    except (TypeError, ValueError):
        costs = None
    if costs is None or not all(0 <= each < math.inf for each in costs) or not costs.route:
        raise ValueError(
            f"--costs must be three numbers that are not negative, the last above 0, got {text!r}"
        )
    return costs


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(
            f"Simulating {done + 1} of {total}",
            end="\r\x1b[K" if done + 1 == total else "\r",
            file=sys.stderr,
        )
    elif done * 4 // total != (done - 1) * 4 // total:
        print(f"Simulating {done + 1} of {total}", file=sys.stderr)


def _text(advice: simulation.Advice, setting: wording.Setting) -> list[str]:
    lines = [*setting.summary(), wording.LEFT_OUT, *setting.warnings()]
    for cell in advice.cells():
        lines += [
            "",
            f"{cell[0].ep_size} ranks, {cell[0].tokens:,} tokens a step".ljust(36)
            + "us a layer   GiB more a GPU",
        ]
        lines += [
            f"{'*' * row.best:>2} {row.name:<33}{row.microseconds:10.0f}{row.gibibytes:17.1f}"
            for row in cell
        ]
        lines.append(f"   {wording.verdict(cell)}")
    if advice.drifts:
        lines += ["", "Between the loads:", *map(wording.drift, advice.drifts)]
    best: dict[simulation.Choice, list[simulation.Row]] = {}
    for row in map(wording.best_of, advice.cells()):
        best.setdefault(row.choice, []).append(row)
    for choice, rows in best.items():
        sizes = " or ".join(f"{row.tokens:,}" for row in rows)
        lines += ["", f"For {choice.ep_size} ranks and {sizes} tokens ({rows[0].name}):"]
        for engine, commands in setting.commands(choice).items():
            lines += [f"  # {engine}", *(f"  {each}" for each in commands)]
    return lines


def read(given: argparse.Namespace) -> tuple[wording.Setting, list[int], list[int]]:
    """With the rank counts and the batch sizes."""
    loads, model = load_flags.read(given)
    assert model
    costs = _measured(given.costs) if given.costs else Costs.of(model, GPUS[given.gpu])
    ep_size = (
        str(loads[0].ranks or min(8, model.experts)) if given.ep_size is None else given.ep_size
    )
    names = ("load", "routes") if given.load or given.routes else ("server",)
    flags = [f"--{name}={each}" for name in names for each in getattr(given, name)]
    flags += [
        f"--{name}={value}" for name in ("model", "config") if (value := getattr(given, name))
    ]
    sizes = (
        _sizes("--ep-size", ep_size, model.experts),
        _sizes("--tokens", given.tokens, _MOST_TOKENS),
    )
    return wording.Setting(loads, model, costs, flags), *sizes


def run(given: argparse.Namespace) -> None:
    load_flags.refuse_own_input("--html", given.html, given)
    setting, ep_sizes, batches = read(given)
    advice = simulation.advise(
        setting.loads, setting.model, setting.costs, ep_sizes, batches, _show_progress
    )
    if given.html:
        writing.write("--html", given.html, page.render(advice, setting).encode(errors="replace"))
    if given.json:
        drifts = [
            each._asdict() | {"rebalancing_pays": each.rebalancing_pays} for each in advice.drifts
        ]
        rows = list(map(dataclasses.asdict, advice.rows))
        print(
            json.dumps(
                {
                    "rows": rows,
                    "drift": drifts,
                    "costs": setting.costs._asdict(),
                    "warnings": setting.warnings(),
                }
            )
        )
    else:
        for line in _text(advice, setting):
            print(_native.printable(line.encode(errors="backslashreplace").decode()))
