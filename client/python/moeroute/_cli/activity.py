"""What servers have counted."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._api.tls import Tls, tls_files
from .._files.loads import Load

Counts = NDArray[np.int64]
_SESSION_COUNTS = ("calls", "timed_calls", "nanoseconds", "fallbacks")
_LAYER_FIELDS = ("load", "recent_load", "recent_rank_load", "physical_to_logical_map")


class Key(NamedTuple):
    model: str
    experts: int
    layer: int


class Layer(NamedTuple):
    load: Counts
    recent: Counts
    ranks: Counts
    slots: Counts
    topk: int
    seconds: int

    def plus(self, other: "Layer") -> "Layer":
        ranks = self.ranks + other.ranks if len(self.ranks) == len(other.ranks) else self.ranks
        sums = self.load + other.load, self.recent + other.recent, ranks
        return Layer(*sums, self.slots, self.topk, max(self.seconds, other.seconds))


def _counts(values: Any) -> Counts:
    return np.array(values, np.int64)


def _growth(now: Counts, before: Counts | None) -> Counts:
    """A count that has fallen is a new server's."""
    return now if before is None or (now < before).any() else now - before


@dataclasses.dataclass
class Activity:
    source: str
    layers: dict[Key, Layer]
    sessions: dict[tuple[str, int, int], Counts]  # By server, id and pid. Id 0 is a sum.
    aligned: Counts  # Routes and slots.

    @classmethod
    def read(
        cls, addresses: Sequence[str], tls: Tls | None, model: str | None, experts: int | None
    ) -> "Activity":
        """Adds up the servers' layers: all of them, or those of a model or a size."""
        total = cls(" + ".join(addresses) or "the server", {}, {}, _counts([0, 0]))
        for address in dict.fromkeys(addresses or [""]):
            message = json.loads(_native.activity(address, tls_files(tls)))
            total.aligned += [message["aligned_routes"], message["aligned_slots"]]
            for each in message["sessions"] + message["ended_sessions"]:
                total.sessions[address, each["id"], each["pid"]] = _counts(
                    [each[name] for name in _SESSION_COUNTS]
                )
            for each in message["layers"]:
                layer = Layer._make(
                    [
                        *(_counts(each[name]) for name in _LAYER_FIELDS),
                        each["topk"],
                        each["recent_seconds"],
                    ]
                )
                key = Key(each["model"], len(layer.load), each["layer"])
                if model in (None, key.model) and experts in (None, key.experts, len(layer.slots)):
                    total.layers[key] = (
                        total.layers[key].plus(layer) if key in total.layers else layer
                    )
        return total

    def since(self, earlier: "Activity") -> "Activity":
        """Its calls, that is. The layers' recent load is the server's."""
        sessions = {
            key: _growth(each, earlier.sessions.get(key))
            for key, each in self.sessions.items()
            if key[1]
        }
        return dataclasses.replace(
            self, sessions=sessions, aligned=_growth(self.aligned, earlier.aligned)
        )

    def load(self, recent: bool) -> Load:
        """Of its one model, from layer 0 on."""
        used = {key: each for key, each in self.layers.items() if each.load.any()}
        layers = {key: each for key, each in used.items() if key.layer >= 0} or used
        if not layers:
            raise ValueError("the server must have counted some load to use, got none")
        if len(models := sorted({key.model for key in layers})) > 1:
            raise ValueError(f"--model must choose among the server's models {models}, got nothing")
        if len(sizes := sorted({key.experts for key in layers})) > 1:
            raise ValueError(f"--experts must choose among the layers' sizes {sizes}, got nothing")
        if len(slots := sorted({len(each.slots) for each in layers.values()})) > 1:
            raise ValueError(f"--experts must choose among the layers' slots {slots}, got nothing")
        key, last = max(layers.items())
        idle = last._replace(load=0 * last.load, recent=0 * last.load)
        rows = [*(layers.get(key._replace(layer=each), idle) for each in range(key.layer)), last]
        return Load(
            self.source,
            np.array([each.recent if recent else each.load for each in rows], np.float64),
            numbered=key.layer >= 0,
            model=key.model,
            topk=last.topk,
            seconds=max(each.seconds for each in rows) if recent else 0,
            ranks=len(last.ranks),
            slots=np.array([each.slots for each in rows]),
        )
