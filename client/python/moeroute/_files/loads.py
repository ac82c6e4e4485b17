"""Experts' loads: moeroute's own, SGLang's recorder's, and vLLM's routed experts."""

import base64
import dataclasses
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import reading, tables, writing
from .models import Model
from .reading import Array

_SGLANG = "logical_count"
_FIELDS = ("model", "topk", "seconds", "ranks")


@dataclasses.dataclass(frozen=True)
class Load:
    source: str
    counts: Array  # Routes, or shares of them, as [rows, logical experts].
    numbered: bool = False  # Row i is known to be layer i.
    model: str = ""
    topk: int = 0  # This and the next two are 0 if they are not known.
    seconds: int = 0
    ranks: int = 0
    slots: Array | None = None  # The placement under which it was counted.
    earlier: Array | None = None  # The part of the counts that came in the first half of the time.

    @property
    def busy(self) -> Array:
        """The rows that have routes. The others are dense layers'."""
        return np.flatnonzero(self.counts.any(1))

    @property
    def is_counted(self) -> bool:
        return bool((self.counts % 1 == 0).all())

    @property
    def tokens(self) -> int | None:
        return int(self.counts.sum(1).max()) // self.topk if self.topk and self.is_counted else None

    def describe(self) -> str:
        size = "shares of the routes"
        if self.tokens is not None:
            size = f"{self.tokens:,} tokens"
        elif self.is_counted:
            size = f"{int(self.counts.sum(1).max()):,} routes a layer"
        window = f"within {self.seconds} s" if self.seconds else "over an unknown time"
        of = f" of {self.model!r}" if self.model else ""
        return f"{size}{of} {window}, in {len(self.busy)} MoE layers"

    def of(self, model: Model) -> "Load":
        """With a row for each of the model's layers."""
        with reading.refusing("a load must be of the model of --config", self.source):
            rows, experts = self.counts.shape
            for name, own, its in (
                ("experts", experts, model.experts),
                ("experts a token", self.topk, model.topk),
            ):
                if own not in (0, its):
                    raise ValueError(f"it has {own} {name}, and the model {its}")
            numbers = np.array(range(rows) if self.numbered else model.layers_of_rows(rows))
            known = [
                *model.moe_layers,
                *range(model.layers, model.layers + model.prediction_layers),
            ]
            if len(odd := np.setdiff1d(numbers[self.busy], known)):
                raise ValueError(f"it has routes in layer {odd[0]}, and the model no experts there")

        def spread(table: Array | None, blank: Any = 0) -> Any:
            if table is None:
                return None
            whole = np.full((model.layers, table.shape[1]), blank, table.dtype)
            whole[numbers[numbers < model.layers]] = table[numbers < model.layers]
            return whole

        return dataclasses.replace(
            self,
            counts=spread(self.counts),
            numbered=True,
            topk=model.topk,
            slots=None if self.slots is None else spread(self.slots, self.slots[-1]),
            earlier=spread(self.earlier),
        )


def add(loads: Sequence[Load]) -> Load:
    """Of several nodes, times or tasks."""
    first, *others = loads
    for other in others:
        if other.counts.shape != first.counts.shape:
            raise ValueError(
                f"loads must have one shape to be added, got {list(first.counts.shape)} in "
                f"{first.source!r} and {list(other.counts.shape)} in {other.source!r}"
            )
    if not others:
        return first
    return dataclasses.replace(
        first,
        source=" + ".join(each.source for each in loads),
        counts=np.sum([each.counts for each in loads], 0),
        numbered=all(each.numbered for each in loads),
        seconds=0,
        earlier=None,
    )


def _checked(load: Load) -> Load:
    counts = load.counts
    if len(bad := np.argwhere(~(np.isfinite(counts) & (counts >= 0)))):
        row, expert = bad[0]
        raise ValueError(
            f"load[{row}][{expert}] must be finite and not negative, got {counts[row, expert]:g}"
        )
    if not counts.any():
        raise ValueError("every count is zero, so no routes were recorded")
    return load


def read(argument: str) -> Load:
    with reading.refusing(f"--load must be a whole {tables.KINDS} file of routes", argument):
        file = tables.read(argument)
        name = file.choose("load", _SGLANG)
        counts, earlier = file.array(name).astype(np.float64), None
        if (
            name == _SGLANG and counts.ndim == 3
        ):  # Its steps lie in a ring, of which some are blank.
            steps = counts[counts.any((1, 2))]
            counts, earlier = (
                steps.sum(0),
                steps[: len(steps) // 2].sum(0) if len(steps) > 1 else None,
            )
    if counts.ndim not in (1, 2) or counts.size == 0:
        raise ValueError(f"--load must have a row for each layer, got shape {list(counts.shape)}")
    with reading.refusing("--load must hold routes", argument):
        said = {field: file.about[field] for field in _FIELDS if field in file.about}
        if "slots" in file.about:
            said["slots"] = np.array(file.about["slots"])
        numbered = name == _SGLANG or file.about.get("numbered", False)
        return _checked(Load(argument, np.atleast_2d(counts), numbered, earlier=earlier, **said))


def _captures(argument: str) -> list[Array]:
    path, name = reading.split_name(argument)
    match reading.format_of(path):
        case "npy":
            return reading.appended(path)
        case "text":
            content = path.read_bytes()
            text, replies, decoder = (
                content.decode(json.detect_encoding(content)).strip(),
                [],
                json.JSONDecoder(),
            )
            at = 0
            while at < len(
                text
            ):  # One reply of vLLM's server, a list of them, or one after another.
                reply, at = decoder.raw_decode(text, at)
                replies += reply if isinstance(reply, list) else [reply]
                while text[at : at + 1].isspace():
                    at += 1
            encoded = [
                choice.get("routed_experts")
                for each in replies
                for choice in each.get("choices", [each])
            ]
            if not any(encoded):
                raise ValueError(
                    "no reply has routed_experts; start vLLM with --enable-return-routed-experts"
                )
            return [np.load(io.BytesIO(base64.b64decode(each))) for each in encoded if each]
    file = tables.read(argument)
    return [file.array(each) for each in ([file.choose()] if name else file.members)]


def read_routes(argument: str, experts: int) -> Load:
    """Each request's [tokens, layers, topk], in which a layer without experts is all zeros."""
    with reading.refusing("--routes must be a file of vLLM's routed experts", argument):
        captures = _captures(argument)
        for each in captures:
            if (
                each.ndim != 3
                or each.dtype.kind not in "iu"
                or each.shape[1:] != captures[0].shape[1:]
            ):
                raise ValueError(
                    f"each must be integers of one [tokens, layers, topk], but one is {each.dtype} "
                    f"{list(each.shape)}"
                )
        ids = np.concatenate(captures)
        if (largest := ids.max(initial=0)) >= experts:
            raise ValueError(f"it has expert {largest}, and the model only {experts}")
        _, layers, topk = ids.shape

        def counted(part: Array) -> Array:
            counts = np.zeros((layers, experts))
            for layer in range(layers):
                own = part[:, layer]
                # A token's experts differ, so all zeros are no routes.
                own = own[own.any(1)] if topk > 1 or not own.any() else own
                counts[layer] = np.bincount(own[own >= 0].astype(np.int64), minlength=experts)
            return counts

        return _checked(
            Load(argument, counted(ids), topk=topk, earlier=counted(ids[: len(ids) // 2]))
        )


def save(flag: str, path: Path, load: Load) -> None:
    about = {field: getattr(load, field) for field in (*_FIELDS, "numbered")}
    if load.slots is not None:
        about["slots"] = load.slots.tolist()
    counts = load.counts.astype(np.int64)
    match path.suffix.lower():
        case ".npz":
            content = tables.as_npz({"load": counts}, about)
        case ".safetensors":
            content = tables.as_safetensors({"load": counts}, about)
        case ".pt":
            content = tables.as_torch({_SGLANG: counts})
        case ".json":
            content = json.dumps({_SGLANG: counts.tolist()}).encode()
        case _:
            content = tables.as_npy(counts, about)
    writing.write(flag, path, content)
