"""Files of named tables, as loads and placements come, in each engine's container.

moeroute's own say what they are in a JSON object: the last array of a .npy file, a member of an
.npz file, or a .safetensors file's metadata. Those of format 1 have none.
"""

import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import yaml

from . import reading
from .reading import Array

FORMAT = 2
KINDS = ".npy, .npz, .safetensors, .pt, .json or .yaml"
_ABOUT = "moeroute"


class Tables(NamedTuple):
    members: dict[str, Any]  # A file of one table has it under "".
    name: str | None  # The member that the user has named.
    about: dict[str, Any]

    def choose(self, *defaults: str) -> str:
        return reading.choose(self.members, self.name, *defaults)

    def array(self, name: str) -> Array:
        return reading.as_numbers(np.asarray(self.members[name]))


def _from_torch(path: Path) -> Any:
    import torch

    def plain(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.double() if value.is_floating_point() else value).numpy(force=True)

    try:
        value = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is a pickle of more than tensors, which could run code") from None
    return (
        {name: plain(each) for name, each in value.items()}
        if isinstance(value, dict)
        else plain(value)
    )


def _from_text(content: bytes) -> Any:
    text = content.decode(json.detect_encoding(content))
    if text.lstrip().startswith(("[", "{")):
        return json.loads(text)
    value = yaml.safe_load(text)
    if not isinstance(value, dict):
        raise ValueError(f"it starts with {text[:20]!r}")
    return value


def _members(path: Path) -> Any:
    match reading.format_of(path):
        case "npy":
            first, *others = reading.appended(path)
            if [each.dtype.kind for each in others] not in ([], ["U"]):
                raise ValueError(f"it has {len(others) + 1} arrays, one after another")
            return dict(zip(("", _ABOUT), (first, *others), strict=False))
        case "npz":
            with np.load(path) as archive:
                return dict(archive)
        case "safetensors":
            with safetensors.safe_open(path, "numpy") as tensors:
                about = (tensors.metadata() or {}).get(_ABOUT, "{}")
            return safetensors.numpy.load_file(path) | {_ABOUT: about}
        case "torch":
            return _from_torch(path)
    return _from_text(path.read_bytes())


def read(argument: str) -> Tables:
    """FILE, or FILE:NAME."""
    path, name = reading.split_name(argument)
    found = _members(path)
    members = (
        {str(key): each for key, each in found.items()} if isinstance(found, dict) else {"": found}
    )
    about = json.loads(str(members.pop(_ABOUT, "{}")))
    if about.get("format", 1) > FORMAT:
        raise ValueError(f"its format is {about['format']}, and this release reads up to {FORMAT}")
    return Tables(members, name, about)


def _text(about: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **about})


def as_npy(array: Array, about: Mapping[str, Any]) -> bytes:
    """numpy.load gives the array."""
    np.save(buffer := io.BytesIO(), array)
    np.save(buffer, _text(about))
    return buffer.getvalue()


def as_npz(arrays: Mapping[str, Any], about: Mapping[str, Any]) -> bytes:
    np.savez(buffer := io.BytesIO(), **{**arrays, _ABOUT: _text(about)})
    return buffer.getvalue()


def as_safetensors(arrays: Mapping[str, Array], about: Mapping[str, Any]) -> bytes:
    return safetensors.numpy.save(dict(arrays), {_ABOUT: _text(about)})


def as_torch(arrays: Mapping[str, Array]) -> bytes:
    try:
        import torch
    except ImportError:
        raise ValueError("torch must be installed to write a .pt file, got none") from None
    torch.save({name: torch.tensor(each) for name, each in arrays.items()}, buffer := io.BytesIO())
    return buffer.getvalue()
