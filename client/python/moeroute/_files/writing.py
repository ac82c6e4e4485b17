"""The command line's output files."""

import contextlib
import io
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from .reading import Array, split_name


def refuse_own_input(flag: str, out: Path | None, inputs: Iterable[tuple[str, str | None]]) -> None:
    """`inputs` are the flags that name files, each with its argument."""
    for other, argument in inputs:
        with contextlib.suppress(OSError):
            if out is not None and argument is not None and out.samefile(split_name(argument)[0]):
                raise ValueError(f"{flag} must not be the file of {other}, got {str(out)!r}")


def save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes .safetensors if the name says so, else .npz."""
    if path.suffix.lower() == ".safetensors":
        return write("--out", path, safetensors.numpy.save(dict(arrays)))
    np.savez(buffer := io.BytesIO(), **dict[str, Any](arrays))
    write("--out", path, buffer.getvalue())


def write(flag: str, path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # A pipe or a device.
            path.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise ValueError(
            f"{flag} must be a file that can be written, got {str(path)!r}: {error.strerror}"
        ) from error


def _replace(path: Path, content: bytes) -> None:
    """An old file is replaced only whole, and keeps its mode and, if that is allowed, its owner."""
    old = path.stat() if os.path.lexists(path) else None
    partial = path.with_name(f".moeroute-{os.urandom(8).hex()}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with open(descriptor, "wb") as file:
            if old:
                with contextlib.suppress(OSError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
