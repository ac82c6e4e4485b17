"""Placements of experts, in the engines' formats."""

from pathlib import Path

import numpy as np

from .._api.results import Placement
from . import reading, writing

_SLOTS = "physical_to_logical_map"


def load(setting: str, argument: str) -> reading.Array:
    """Each layer's expert in each slot. `setting` is the flag or variable that names the file."""
    return reading.load_layers(setting, argument, _SLOTS)


def save(path: Path, placement: Placement) -> None:
    maps = {name: getattr(placement, name).astype(np.int64) for name in placement._fields[:3]}
    if path.suffix.lower() == ".json":
        writing.save_json(path, {_SLOTS: maps[_SLOTS]})  # SGLang refuses any other key.
    else:
        writing.save(path, maps)
