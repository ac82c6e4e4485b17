"""`moeroute top`."""

import argparse
import collections
import functools
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from .._files import writing
from . import server_flags
from .activity import Activity, Counts, Layer

HELP = "watch a server's expert load and clients"
_RAMP = " .:-=+*#%@"  # Steps of a third of a layer's mean.
_COLOURS = (17, 19, 26, 31, 71, 148, 220, 208, 202, 196)


def _imbalance(load: Counts) -> float:
    return float(load.max() / load.mean())


def _heat(load: Counts, width: int, colour: bool) -> str:
    """A cell for several experts shows the busiest."""
    cells = [part.max() for part in np.array_split(load, min(width, len(load)))]
    levels = np.minimum(np.ceil(3 * np.array(cells) / load.mean()), len(_RAMP) - 1).astype(int)
    if not colour:
        return "".join(_RAMP[level] for level in levels)
    return "".join(f"\x1b[30;48;5;{_COLOURS[level]}m{_RAMP[level]}" for level in levels) + "\x1b[0m"


def _slowest(activity: Activity) -> str:
    clients: dict[str, Counts] = collections.defaultdict(lambda: np.zeros(4, np.int64))
    for (session, pid), counts in activity.sessions.items():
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


def _row(number: int, layer: Layer, width: int, colour: bool) -> str:
    load, ranks = layer.by_expert(), ""
    width -= 16
    if layer.ranks.any():
        cells = max(min(len(layer.ranks), width // 4), 1)
        ranks = f" | ranks {_imbalance(layer.ranks):5.2f}x "
        width -= len(ranks) + cells
        ranks += _heat(layer.ranks, cells, colour)
    heat = _heat(load, max(width, 1), colour)
    return f"{number if number >= 0 else 'none':>5} {_imbalance(load):8.2f}x {heat}{ranks}"


def render(activity: Activity, title: str, width: int, height: int, colour: bool) -> list[str]:
    layers = {key: each for key, each in activity.layers.items() if each.by_expert().any()}
    routes, slots = activity.aligned
    calls, _, _, fallbacks = sum(activity.sessions.values(), np.zeros(4, np.int64))
    waste = f"{1 - routes / slots:.0%}" if slots else "none"
    lines = [
        f"{title}: {calls} calls, {fallbacks} fallbacks, padding waste {waste}"[:width],
        f"slowest client: {_slowest(activity)}"[:width],
        f"layer imbalance experts, from none to 3x the mean: '{_RAMP}'"[:width],
    ]
    shown = sorted(layers, key=lambda key: -_imbalance(layers[key].by_expert()))
    shown = sorted(shown[: max(height - 5, 1)])
    lines += [_row(key[0], layers[key], width, colour) for key in shown]
    if len(shown) < len(layers):
        lines.append(f"and {len(layers) - len(shown)} layers that are better balanced")
    return lines if layers else [*lines, "no routes"]


def _export(activity: Activity, path: Path) -> None:
    table = np.array([each.load for each in activity.in_order()])
    writing.save_array(path, table)
    print(f"wrote the load of {len(table)} layers of {table.shape[1]} experts")


def declare(command: argparse.ArgumentParser) -> None:
    server_flags.declare(command, "the default socket")
    command.add_argument("--interval", type=float, default=1.0, metavar="SECONDS")
    command.add_argument("--once", action="store_true", help="print the totals, and exit")
    command.add_argument(
        "--export",
        type=Path,
        metavar="NPY",
        help="write the total load as [layers, experts], and exit",
    )
    command.add_argument("--experts", type=int, help="only layers with this many experts")


def run(given: argparse.Namespace) -> None:
    read = functools.partial(Activity.read, given.server, server_flags.tls(given), given.experts)
    interval, once = given.interval, given.once
    if not 0.1 <= interval <= 3600:
        raise ValueError(f"--interval must be between 0.1 and 3600, got {interval}")
    shown = last = read()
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
            now = read()
        except (ConnectionError, TimeoutError):
            shown, title = last.since(last), "the server does not answer"
        else:
            shown, last, title = now.since(last), now, f"last {interval:g} s"
