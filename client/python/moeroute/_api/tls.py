import os
from typing import NamedTuple


class Tls(NamedTuple):
    """The PEM files of one end of a TCP connection."""

    certificate: str | os.PathLike[str]
    key: str | os.PathLike[str]
    ca: str | os.PathLike[str]  # Whose certificates the other end may have.


def tls_files(tls: Tls | None) -> list[str]:
    if not isinstance(tls, Tls | None):
        raise ValueError(f"tls must be a moeroute.Tls, got {type(tls).__name__}")
    return [os.fspath(path) for path in tls or ("", "", "")]
