"""What a server has counted."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._api.tls import Tls, tls_files

Counts = NDArray[np.int64]
_SESSION_COUNTS = ("calls", "timed_calls", "nanoseconds", "fallbacks")
_LAYER_FIELDS = ("load", "recent_load", "recent_rank_load", "physical_to_logical_map")


class Layer(NamedTuple):
    load: Counts
    recent: Counts
    ranks: Counts
    slots: Counts

    def by_expert(self) -> Counts:
        """A slot's count may be of several experts, if they have been placed."""
        placed = self.slots.size and not np.array_equal(self.slots, np.arange(len(self.load)))
        return self.recent if placed and self.load.any() else self.load


def _growth(now: Counts, before: Counts | None) -> Counts:
    """A count that has fallen is a new server's."""
    return now if before is None or (now < before).any() else now - before


@dataclasses.dataclass
class Activity:
    layers: dict[tuple[int, int], Layer]  # By layer and number of experts.
    sessions: dict[tuple[int, int], Counts]  # By id and pid: _SESSION_COUNTS. Id 0 is a sum.
    aligned: Counts  # Routes and slots.

    @classmethod
    def read(cls, address: str | None, tls: Tls | None, experts: int | None) -> "Activity":
        def counts(values: Any) -> Counts:
            return np.array(values, np.int64)

        message = json.loads(_native.activity(address or "", tls_files(tls)))
        return cls(
            {
                (int(each["layer"]), len(each["load"])): Layer._make(
                    counts(each[name]) for name in _LAYER_FIELDS
                )
                for each in message["layers"]
                if experts in (None, len(each["load"]))
            },
            {
                (int(each["id"]), int(each["pid"])): counts(
                    [each[name] for name in _SESSION_COUNTS]
                )
                for each in message["sessions"] + message["ended_sessions"]
            },
            counts([message["aligned_routes"], message["aligned_slots"]]),
        )

    def since(self, earlier: "Activity") -> "Activity":
        loads = {key: each.load for key, each in earlier.layers.items()}
        return Activity(
            {
                key: each._replace(load=_growth(each.load, loads.get(key)))
                for key, each in self.layers.items()
            },
            {
                key: _growth(each, earlier.sessions.get(key))
                for key, each in self.sessions.items()
                if key[0]
            },
            _growth(self.aligned, earlier.aligned),
        )

    def in_order(self) -> list[Layer]:
        """From layer 0 on. One that has had no routes is like the last, and idle."""
        used = {key: each for key, each in self.layers.items() if each.load.any()}
        layers = {key: each for key, each in used.items() if key[0] >= 0} or used
        sizes = sorted({experts for _, experts in layers})
        if not sizes:
            raise ValueError("the server must have counted some load to use, got none")
        if len(sizes) > 1:
            raise ValueError(f"--experts must choose among the layers' sizes {sizes}, got nothing")
        last = layers[max(layers)]
        idle = Layer(0 * last.load, 0 * last.recent, 0 * last.ranks, last.slots)
        earlier = (self.layers.get((number, sizes[0]), idle) for number in range(max(layers)[0]))
        return [*earlier, last]
