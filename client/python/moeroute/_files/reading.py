"""The command line's input files."""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

Array = np.ndarray[Any, Any]


def _choose(names: list[str], wanted: str | None, default: str) -> str:
    if wanted is None and len(names) == 1:
        return names[0]
    if (wanted or default) in names:
        return wanted or default
    listed = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
    raise ValueError(
        f"it has no array named {wanted or default!r}; add :NAME for one of ({listed})"
    )


def _read(path: Path, name: str | None, default: str, json_too: bool) -> list[Array]:
    """Several, if numpy.save has appended them."""
    with path.open("rb") as file:
        # By content, since files get renamed.
        head = file.peek(9)[:9]
        if head.startswith(b"\x93NUMPY"):
            arrays = []
            while file.peek(1):
                arrays.append(np.lib.format.read_array(file))
            return arrays
        if head[7:] == b"\0{":
            with safetensors.safe_open(path, "numpy") as tensors:
                return [np.asarray(tensors.get_tensor(_choose(tensors.keys(), name, default)))]
        if head.startswith(b"PK"):
            with np.load(file) as archive:
                if any(member.endswith("data.pkl") for member in archive.files):
                    raise ValueError("it is from torch.save; use numpy.save or safetensors instead")
                return [np.asarray(archive[_choose(archive.files, name, default)])]
        if not (json_too and head):
            raise ValueError(f"it starts with {head!r}" if head else "it is empty")
        value = json.load(file)
    if isinstance(value, dict):
        value = value[_choose(list(value), name, default)]
    return [np.array(value)]


def _as_numbers(array: Array) -> Array:
    if array.dtype == np.dtype("V2"):  # How numpy.save writes bfloat16.
        return array.view(ml_dtypes.bfloat16)
    if array.dtype.kind not in "iuf" and array.dtype != ml_dtypes.bfloat16:
        raise ValueError("it holds something other than numbers")
    # The arithmetic is float32 in any case.
    return array.astype(np.float32) if array.dtype.kind == "f" and array.itemsize > 4 else array


def split_name(argument: str) -> tuple[Path, str | None]:
    """FILE, or FILE:NAME for a file of several arrays."""
    if ":" not in argument or os.path.exists(argument):
        return Path(argument), None
    file, _, name = argument.rpartition(":")
    return Path(file), name


def _load(rule: str, argument: str, default: str, *, json_too: bool, several: bool) -> list[Array]:
    try:
        with warnings.catch_warnings(action="ignore"):
            arrays = list(map(_as_numbers, _read(*split_name(argument), default, json_too)))
    # Damage can come out of the readers as nearly any exception.
    except Exception as error:
        raise ValueError(f"{rule}, got {argument!r}: {error}") from error
    if len(arrays) > 1 and not several:
        raise ValueError(
            f"{rule}, got {argument!r}: it has {len(arrays)} arrays, one after another"
        )
    if len(dtypes := {array.dtype.name for array in arrays}) > 1:
        raise ValueError(f"{rule}, got {argument!r}: its batches differ in dtype, {sorted(dtypes)}")
    return arrays


def load(flag: str, argument: str, as_batch: Callable[[Array], Array] | None) -> Array:
    """With `as_batch`, which gives an array a row for each token, appended arrays are joined."""
    rule = f"--{flag} must be a whole .npy, .npz or .safetensors file"
    arrays = _load(rule, argument, flag, json_too=False, several=as_batch is not None)
    return arrays[0] if as_batch is None else np.concatenate(list(map(as_batch, arrays)))


def load_layers(setting: str, argument: str, default: str) -> Array:
    """A table with a row for each layer, which may be JSON too."""
    rule = f"{setting} must be a whole .npy, .npz, .safetensors or .json file"
    (array,) = _load(rule, argument, default, json_too=True, several=False)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{setting} must have a row for each layer, got shape {list(array.shape)}")
    return np.atleast_2d(array)
