"""The command line's input files."""

import contextlib
import os
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

Array = np.ndarray[Any, Any]


def choose(members: Iterable[str], wanted: str | None, *defaults: str) -> str:
    names = list(members)
    if wanted is None and len(names) == 1:
        return names[0]
    for name in [wanted] if wanted else defaults:
        if name in names:
            return name
    listed = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
    raise ValueError(
        f"it has no array named {wanted or defaults[0]!r}; add :NAME for one of ({listed})"
    )


def format_of(path: Path) -> str:
    """By content, since files get renamed: npy, npz, safetensors, torch or text."""
    with path.open("rb") as file:
        head = file.read(9)
    if not head:
        raise ValueError("it is empty")
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return (
                "torch" if any(each.endswith("data.pkl") for each in archive.namelist()) else "npz"
            )
    if head[7:] == b"\0{":
        return "safetensors"
    return "npy" if head.startswith(b"\x93NUMPY") else "torch" if head[0] == 0x80 else "text"


def appended(path: Path) -> list[Array]:
    """All that numpy.save has written to a file, one after another."""
    arrays = []
    with path.open("rb") as file:
        while file.peek(1):
            arrays.append(np.lib.format.read_array(file))
    return arrays


def _read(path: Path, name: str | None, default: str) -> list[Array]:
    match format_of(path):
        case "npy":
            return appended(path)
        case "safetensors":
            with safetensors.safe_open(path, "numpy") as tensors:
                return [np.asarray(tensors.get_tensor(choose(tensors.keys(), name, default)))]
        case "npz":
            with np.load(path) as archive:
                return [np.asarray(archive[choose(archive.files, name, default)])]
        case "torch":
            raise ValueError("it is from torch.save; use numpy.save or safetensors instead")
    with path.open("rb") as file:
        raise ValueError(f"it starts with {file.read(9)!r}")


def as_numbers(array: Array) -> Array:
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


@contextlib.contextmanager
def refusing(rule: str, argument: str) -> Iterator[None]:
    """Damage can come out of the readers as nearly any exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise ValueError(f"{rule}, got {argument!r}: {error}") from error


def load(flag: str, argument: str, as_batch: Callable[[Array], Array] | None) -> Array:
    """With `as_batch`, which gives an array a row for each token, appended arrays are joined."""
    with refusing(f"--{flag} must be a whole .npy, .npz or .safetensors file", argument):
        arrays = list(map(as_numbers, _read(*split_name(argument), flag)))
        if len(arrays) > 1 and as_batch is None:
            raise ValueError(f"it has {len(arrays)} arrays, one after another")
        if len(dtypes := {array.dtype.name for array in arrays}) > 1:
            raise ValueError(f"its batches differ in dtype, {sorted(dtypes)}")
    return arrays[0] if as_batch is None else np.concatenate(list(map(as_batch, arrays)))
