"""Placements of experts: moeroute's own, and SGLang's, vLLM's and TensorRT-LLM's."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from .._api.results import Placement
from . import reading, tables, writing
from .reading import Array

_SLOTS = "physical_to_logical_map"
_VLLM = "phys2log"
_TENSORRT = "initial_global_assignments"


class Saved(NamedTuple):
    slots: Array  # Each row's expert in each slot.
    layers: list[int] | None  # The rows' numbers, if the file says.
    ranks: int  # 0 if it does not say.

    def rows_for(self, wanted: Sequence[int]) -> Array:
        """Once its rows have numbers."""
        rows = dict(zip(self.layers or (), self.slots, strict=True))
        if absent := [each for each in wanted if each not in rows]:
            raise ValueError(
                f"it has no layer {absent[0]}, only {len(rows)} from {min(rows)} to {max(rows)}"
            )
        return np.array([rows[each] for each in wanted])


def _parse(file: tables.Tables) -> Saved:
    name = file.choose(_SLOTS, _VLLM, _TENSORRT)
    if name == _TENSORRT:
        rows = file.members[name]
        return Saved(reading.as_numbers(np.array(list(rows.values()))), list(map(int, rows)), 0)
    slots = np.atleast_2d(file.array(name))
    if name.endswith(_VLLM):
        layers = file.array(name.replace(_VLLM, "layer_ids")).tolist()
        return Saved(slots, layers, int(file.array("world_size")))
    layers = file.about.get("layers")
    return Saved(slots if layers is None else slots[layers], layers, file.about.get("ranks", 0))


def read(setting: str, argument: str) -> Saved:
    """`setting` is the flag or variable that names the file."""
    with reading.refusing(
        f"{setting} must be a whole {tables.KINDS} file of a placement", argument
    ):
        saved = _parse(tables.read(argument))
        slots = saved.slots
        if slots.ndim != 2 or slots.size == 0 or (slots % 1).any():
            raise ValueError(
                f"it must have a row of whole numbers for each layer, but has {slots.dtype} "
                f"{list(slots.shape)}"
            )
        if saved.layers is not None and len(set(saved.layers)) != len(slots):
            raise ValueError(f"it has {len(slots)} rows, for {len(set(saved.layers))} layers")
    return saved._replace(slots=slots.astype(np.int64))


def save(path: Path, placement: Placement, ranks: int, rows: list[int], numbered: bool) -> None:
    """`rows` are those of MoE layers. If it is `numbered`, row i is known to be layer i."""
    maps = {name: getattr(placement, name).astype(np.int64) for name in placement._fields[:3]}
    slots = maps[_SLOTS]
    about = {
        "experts": placement.logical_replica_count.shape[1],
        "ranks": ranks,
        "layers": rows if numbered else None,
    }
    match path.suffix.lower():
        case ".json":  # SGLang refuses any other key.
            content = json.dumps({_SLOTS: slots.tolist()}).encode()
        case ".pt":
            content = tables.as_torch({_SLOTS: slots})
        case ".yaml" | ".yml":
            fields = {
                _TENSORRT: {row: slots[row].tolist() for row in rows},
                "layer_updates_per_iter": 0,
                "num_slots": slots.shape[1],
            }
            content = yaml.safe_dump(fields, default_flow_style=None).encode()
        case ".safetensors":
            content = tables.as_safetensors(maps, about)
        case _:
            content = tables.as_npz(
                maps | {_VLLM: slots[rows], "layer_ids": rows, "world_size": ranks}, about
            )
    writing.write("--out", path, content)
