"""The command line's array files."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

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


def _read(path: Path, name: str | None, default: str) -> Array:
    with path.open("rb") as file:
        head = file.read(9)
    # By content, since files get renamed.
    if head.startswith(b"\x93NUMPY"):
        return np.asarray(np.load(path, mmap_mode="r"))
    if head[8:] == b"{":
        with safetensors.safe_open(path, "numpy") as tensors:
            return np.asarray(tensors.get_tensor(_choose(tensors.keys(), name, default)))
    if head.startswith(b"PK"):
        with np.load(path) as archive:
            if any(member.endswith("data.pkl") for member in archive.files):
                raise ValueError("it is from torch.save; use numpy.save or safetensors instead")
            return np.asarray(archive[_choose(archive.files, name, default)])
    raise ValueError(f"it starts with {head!r}" if head else "it is empty")


def _read_table(path: Path, name: str | None, default: str) -> Array:
    with path.open("rb") as file:
        head = file.read(9)
    if not head or head.startswith((b"\x93NUMPY", b"PK")) or head[7:] == b"\0{":
        return _read(path, name, default)
    value = json.loads(path.read_bytes())
    if isinstance(value, dict):
        value = value[_choose(list(value), name, default)]
    if (array := np.array(value)).dtype.kind not in "iuf":
        raise ValueError("it holds something other than numbers")
    return array


def load(flag: str, argument: str) -> Array:
    """Reads FILE, or FILE:NAME from a file of several arrays."""
    rule = f"--{flag} must be a whole .npy, .npz or .safetensors file"
    return _load(rule, argument, _read, flag)


def load_layers(setting: str, argument: str, default: str) -> Array:
    """The same for a table with a row for each layer, which may be JSON too."""
    rule = f"{setting} must be a whole .npy, .npz, .safetensors or .json file"
    array = _load(rule, argument, _read_table, default)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{setting} must have a row for each layer, got shape {list(array.shape)}")
    return np.atleast_2d(array)


def _load(
    rule: str, argument: str, read: Callable[[Path, str | None, str], Array], default: str
) -> Array:
    path, name = Path(argument), None
    if ":" in argument and not path.exists():
        file, _, name = argument.rpartition(":")
        path = Path(file)
    try:
        array = read(path, name, default)
    except (
        OSError,
        ValueError,
        EOFError,
        TypeError,
        AttributeError,
        RecursionError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"{rule}, got {argument!r}: {error}") from error
    if array.dtype == np.dtype("V2"):  # How numpy.save writes bfloat16.
        return array.view(ml_dtypes.bfloat16)
    # The arithmetic is float32 in any case.
    return array.astype(np.float32) if array.dtype.kind == "f" and array.itemsize > 4 else array


def save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes .safetensors if the name says so, else .npz."""
    with _replacing("--out", path) as file:
        if path.suffix.lower() == ".safetensors":
            file.write(safetensors.numpy.save(dict(arrays)))
        else:
            np.savez(file, **dict[str, Any](arrays))


def save_json(path: Path, arrays: Mapping[str, Array]) -> None:
    with _replacing("--out", path) as file:
        file.write(json.dumps({name: each.tolist() for name, each in arrays.items()}).encode())


def save_array(path: Path, array: Array) -> None:
    with _replacing("--export", path) as file:
        np.save(file, array)


@contextlib.contextmanager
def _replacing(flag: str, path: Path) -> Iterator[BinaryIO]:
    """An old file is replaced only whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise ValueError(
            f"{flag} must be a file that can be written, got {str(path)!r}: {error.strerror}"
        ) from error
