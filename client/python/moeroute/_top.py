"""`moeroute top`."""

import collections
import dataclasses
import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from . import _files, _native
from ._tls import Tls, tls_files

_Load = NDArray[np.int64]
_RAMP = " .:-=+*#%@"  # Steps of a third of a layer's mean.
_COLOURS = (17, 19, 26, 31, 71, 148, 220, 208, 202, 196)
_SESSION_COUNTS = ("calls", "timed_calls", "nanoseconds", "fallbacks")


@dataclasses.dataclass
class Activity:
    layers: dict[tuple[int, int], _Load]  # By layer and number of experts.
    sessions: dict[tuple[int, int], _Load]  # By id and pid: _SESSION_COUNTS.
    aligned: _Load  # Routes and slots.

    @classmethod
    def read(cls, address: str | None, tls: Tls | None, experts: int | None) -> "Activity":
        message = json.loads(_native.activity(address or "", tls_files(tls)))
        return cls(
            {
                (int(each["layer"]), len(each["load"])): np.array(each["load"], np.int64)
                for each in message["layers"]
                if experts in (None, len(each["load"]))
            },
            {
                (int(each["id"]), int(each["pid"])): np.array(
                    [each[name] for name in _SESSION_COUNTS], np.int64
                )
                for each in message["sessions"]
            },
            np.array([message["aligned_routes"], message["aligned_slots"]], np.int64),
        )

    def since(self, earlier: "Activity") -> "Activity":
        """A count that has fallen is a new server's."""

        def growth(now: _Load, before: _Load | None) -> _Load:
            return now if before is None or (now < before).any() else now - before

        return Activity(
            {key: growth(load, earlier.layers.get(key)) for key, load in self.layers.items()},
            {key: growth(each, earlier.sessions.get(key)) for key, each in self.sessions.items()},
            growth(self.aligned, earlier.aligned),
        )


def _imbalance(load: _Load) -> float:
    return float(load.max() / load.mean())


def _heat(load: _Load, width: int, colour: bool) -> str:
    """A cell for several experts shows the busiest."""
    cells = [part.max() for part in np.array_split(load, min(width, len(load)))]
    levels = np.minimum(np.ceil(3 * np.array(cells) / load.mean()), len(_RAMP) - 1).astype(int)
    if not colour:
        return "".join(_RAMP[level] for level in levels)
    return "".join(f"\x1b[30;48;5;{_COLOURS[level]}m{_RAMP[level]}" for level in levels) + "\x1b[0m"


def _slowest(activity: Activity) -> str:
    clients: dict[str, _Load] = collections.defaultdict(lambda: np.zeros(4, np.int64))
    for (session, pid), counts in activity.sessions.items():
        clients[f"pid {pid}" if pid else f"session {session}"] += counts
    means = {name: counts[2] / counts[1] / 1000 for name, counts in clients.items() if counts[1]}
    if not means:
        return "none has been timed"
    name = max(means, key=means.__getitem__)
    calls, _, _, fallbacks = clients[name]
    return (
        f"{name}, {means[name]:.1f} us a call in the server, {calls} calls, {fallbacks} fallbacks"
    )


def render(activity: Activity, title: str, width: int, height: int, colour: bool) -> list[str]:
    layers = {key: load for key, load in activity.layers.items() if load.any()}
    routes, slots = activity.aligned
    calls, _, _, fallbacks = sum(activity.sessions.values(), np.zeros(4, np.int64))
    waste = f"{1 - routes / slots:.0%}" if slots else "none"
    lines = [
        f"{title}: {calls} calls, {fallbacks} fallbacks, padding waste {waste}"[:width],
        f"slowest client: {_slowest(activity)}"[:width],
        f"layer imbalance experts, from none to 3x the mean: '{_RAMP}'"[:width],
    ]
    shown = sorted(layers, key=lambda key: -_imbalance(layers[key]))[: max(height - 5, 1)]
    for key in sorted(shown):
        heat = _heat(layers[key], max(width - 16, 1), colour)
        lines.append(
            f"{key[0] if key[0] >= 0 else 'none':>5} {_imbalance(layers[key]):8.2f}x {heat}"
        )
    if len(shown) < len(layers):
        lines.append(f"and {len(layers) - len(shown)} layers that are better balanced")
    return lines if layers else [*lines, "no routes"]


def _export(activity: Activity, path: Path) -> None:
    used = {key: load for key, load in activity.layers.items() if load.any()}
    layers = {key: load for key, load in used.items() if key[0] >= 0} or used
    sizes = sorted({experts for _, experts in layers})
    if not sizes:
        raise ValueError("the server must have counted some load to export, got none")
    if len(sizes) > 1:
        raise ValueError(f"--experts must choose among the layers' sizes {sizes}, got nothing")
    table = np.zeros((max(max(layer for layer, _ in layers), 0) + 1, sizes[0]), np.int64)
    for (layer, _), load in layers.items():
        table[layer] = load
    _files.save_array(path, table)
    print(f"wrote the load of {len(table)} layers of {sizes[0]} experts")


def run(
    address: str | None,
    tls: Tls | None,
    interval: float,
    once: bool,
    export: Path | None,
    experts: int | None,
) -> None:
    if not 0.1 <= interval <= 3600:
        raise ValueError(f"--interval must be between 0.1 and 3600, got {interval}")
    shown = last = Activity.read(address, tls, experts)
    if export is not None:
        return _export(last, export)
    live, title = sys.stdout.isatty(), "so far"
    while True:
        width, height = shutil.get_terminal_size()
        lines = render(shown, title, width, height if live and not once else sys.maxsize, live)
        print("\x1b[H\x1b[J" * (live and not once) + "\n".join(lines), flush=True)
        if once:
            return
        time.sleep(interval)
        try:
            now = Activity.read(address, tls, experts)
        except (ConnectionError, TimeoutError):
            shown, title = last.since(last), "the server does not answer"
        else:
            shown, last, title = now.since(last), now, f"last {interval:g} s"
