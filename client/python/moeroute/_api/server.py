import atexit
from collections.abc import Sequence
from typing import Self

from .. import _native
from .tls import Tls, tls_files


class Server:
    """The routing service, on threads of this process. It runs until `close`, or until exit."""

    def __init__(self, native: _native.Server, addresses: list[str], metrics_address: str) -> None:
        self._native = native
        self.addresses = addresses
        """What it listens on, with ports filled in."""
        self.metrics_address = metrics_address
        """Likewise. Empty unless they were asked for."""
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
    listen: str | Sequence[str] | None = None,
    *,
    devices: str | Sequence[str] | None = None,
    resident: bool = False,
    allow_uids: Sequence[int] = (),
    tls: Tls | None = None,
    insecure: bool = False,
    metrics: str | int | None = None,
    expert_metrics: bool = False,
) -> Server:
    """Starts a server on each "unix:PATH" or "HOST:PORT", or else on the default socket.

    `devices` are "cuda:N", a GPU's UUID, "cpu" or "cpu:N"; by default every GPU, else the CPU.
    The other options are the flags of `moeroute serve`; see docs/operation.md.
    """
    if not isinstance(allow_uids, Sequence) or not all(
        isinstance(uid, int) and 0 <= uid < 2**32 for uid in allow_uids
    ):
        raise ValueError(f"allow_uids must be a sequence of uids, got {allow_uids!r}")
    return Server(
        *_native.serve(
            _as_list("listen", listen),
            _as_list("devices", devices),
            bool(resident),
            list(allow_uids),
            tls_files(tls),
            bool(insecure),
            "" if metrics is None else str(metrics),
            bool(expert_metrics),
        )
    )
