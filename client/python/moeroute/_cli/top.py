"""`moeroute top`."""

import argparse
import collections
import itertools
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from .. import _native
from .._files import loads
from . import load_flags
from .activity import Activity, Counts, Key, Layer

HELP = "watch a server's expert load and clients"
_RAMP = " .:-=+*#%@"  # Steps of a third of a layer's mean.
_COLOURS = (17, 19, 26, 31, 71, 148, 220, 208, 202, 196)


def _imbalance(load: Counts) -> float:
    return float(load.max() / load.mean())


def _cell(level: int, colour: bool) -> str:
    return f"\x1b[30;48;5;{_COLOURS[level]}m" * colour + _RAMP[level]


def _heat(load: Counts, width: int, colour: bool) -> str:
    """A cell for several experts shows the busiest."""
    cells = [part.max() for part in np.array_split(load, min(width, len(load)))]
    levels = np.minimum(np.ceil(3 * np.array(cells) / load.mean()), len(_RAMP) - 1).astype(int)
    return "".join(_cell(level, colour) for level in levels) + "\x1b[0m" * colour


def _slowest(activity: Activity) -> str:
    clients: dict[str, Counts] = collections.defaultdict(lambda: np.zeros(4, np.int64))
    for (_, session, pid), counts in activity.sessions.items():
        if session:
            clients[f"pid {pid}" if pid else f"session {session}"] += counts
    means = {name: counts[2] / counts[1] / 1000 for name, counts in clients.items() if counts[1]}
    if not means:
        return "none has been timed"
    name = max(means, key=means.__getitem__)
    calls, _, _, fallbacks = clients[name]
    return (
        f"{name}, {means[name]:.1f} us a call in the server, {calls} calls, {fallbacks} fallbacks"
    )


def _row(number: int, layer: Layer, cells: int, rank_cells: int, colour: bool) -> str:
    row = f"{number if number >= 0 else 'none':>5} {_imbalance(layer.recent):8.2f}x "
    row += _heat(layer.recent, cells, colour)
    if not layer.ranks.any():
        return row
    return f"{row} | ranks {_imbalance(layer.ranks):5.2f}x {_heat(layer.ranks, rank_cells, colour)}"


def _axis(experts: int, cells: int) -> str:
    """The first expert of every eighth cell."""
    firsts = [part[0] for part in np.array_split(np.arange(experts), min(cells, experts))]
    return "".join(f"{first:<8}" for first in firsts[::8]).rstrip()


def _table(layers: dict[Key, Layer], width: int, colour: bool) -> list[str]:
    """Of one model's layers."""
    model, experts, _ = next(iter(layers))
    ranks = max(len(each.ranks) for each in layers.values())
    rank_cells = max(min(ranks, (width - 16) // 4), 1)
    cells = max(width - 16 - (16 + rank_cells if ranks else 0), 1)
    tokens = max(each.recent.sum() // each.topk for each in layers.values())
    seconds = max(each.seconds for each in layers.values())
    name = _native.printable(model) if model else "a model without a name"
    return [
        f"{name}: {tokens:,} recent tokens, within {seconds} s, to {experts} experts"[:width],
        f"layer imbalance {_axis(experts, cells)}"[:width],
        *(_row(key.layer, each, cells, rank_cells, colour) for key, each in layers.items()),
    ]


def _legend(colour: bool) -> str:
    ramp = "".join(_cell(level, colour) for level in range(len(_RAMP))) + "\x1b[0m" * colour
    return f"legend: '{ramp}' is none to 3x the mean; imbalance is the busiest over the mean"


def render(activity: Activity, title: str, width: int, height: int, colour: bool) -> list[str]:
    layers = {key: each for key, each in activity.layers.items() if each.recent.any()}
    routes, slots = activity.aligned
    calls, _, _, fallbacks = sum(activity.sessions.values(), np.zeros(4, np.int64))
    waste = f"{1 - routes / slots:.0%}" if slots else "none"
    lines = [
        f"{title}: {calls} calls, {fallbacks} fallbacks, padding waste {waste}"[:width],
        f"slowest client: {_slowest(activity)}"[:width],
    ]
    if not layers:
        return [*lines, "no routes"]
    room = max(height - 5 - 2 * len({key[:2] for key in layers}), 1)
    shown = sorted(sorted(layers, key=lambda key: -_imbalance(layers[key].recent))[:room])
    for _, keys in itertools.groupby(shown, lambda key: key[:2]):
        lines += _table({key: layers[key] for key in keys}, width, colour)
    if len(shown) < len(layers):
        lines.append(f"and {len(layers) - len(shown)} layers that are better balanced")
    return [*lines, _legend(colour)]


def _export(activity: Activity, path: Path) -> None:
    load = activity.load(recent=False)
    loads.save("--export", path, load)
    print("wrote the load of {} layers of {} experts".format(*load.counts.shape))


def declare(command: argparse.ArgumentParser) -> None:
    load_flags.declare_servers(command, "the default socket")
    command.add_argument("--interval", type=float, default=1.0, metavar="SECONDS")
    command.add_argument("--once", action="store_true", help="print the totals, and exit")
    command.add_argument(
        "--export",
        type=Path,
        metavar="FILE",
        help="write the total load as [layers, logical experts], and exit",
    )


def run(given: argparse.Namespace) -> None:
    interval, once = given.interval, given.once
    if not 0.1 <= interval <= 3600:
        raise ValueError(f"--interval must be between 0.1 and 3600, got {interval}")
    shown = last = load_flags.activity(given)
    if given.export is not None:
        return _export(last, given.export)
    live, title = sys.stdout.isatty(), "so far"
    while True:
        width, height = shutil.get_terminal_size()
        lines = render(shown, title, width, height if live and not once else sys.maxsize, live)
        print("\x1b[H\x1b[J" * (live and not once) + "\n".join(lines), flush=True)
        if once:
            return
        time.sleep(interval)
        try:
            now = load_flags.activity(given)
        except (ConnectionError, TimeoutError):
            shown, title = last.since(last), "the server does not answer"
        else:
            shown, last, title = now.since(last), now, f"last {interval:g} s"
