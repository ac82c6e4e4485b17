import atexit
from collections.abc import Sequence
from typing import Self

from . import _native


class Server:
    """The routing service, on threads of this process. It runs until `close`, or until exit."""

    def __init__(self, native: _native.Server, addresses: list[str]) -> None:
        self._native = native
        self.addresses = addresses
        """What it listens on, with ports filled in."""
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Finishes the calls in flight, frees every session and removes the sockets."""
        atexit.unregister(self.close)
        self._native.close()


def _as_list(name: str, value: str | Sequence[str] | None) -> list[str]:
    items = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{name} must be a string or a sequence of them, got {value!r}")
    return list(items)


def serve(
    listen: str | Sequence[str] | None = None, *, devices: str | Sequence[str] | None = None, resident: bool = False
) -> Server:
    """Starts a server on each "unix:PATH" or "HOST:PORT", or else on the default socket.

    `devices` are "cuda:N", a GPU's UUID, "cpu" or "cpu:N"; by default every GPU, else the CPU.
    With `resident`, a kernel that stays on each GPU serves its lanes; see docs/lanes.md.
    """
    return Server(*_native.serve(_as_list("listen", listen), _as_list("devices", devices), bool(resident)))
