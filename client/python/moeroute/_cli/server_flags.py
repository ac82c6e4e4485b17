"""The flags by which a command names a server."""

import argparse
from typing import Any

from .. import Tls


def declare(command: argparse.ArgumentParser, default: str, several: bool = False) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []} if several else {}
    command.add_argument("--server", metavar="ADDRESS", help=f"default: {default}", **repeated)
    for name in Tls._fields:
        flags = (f"--tls-{name}", f"--tls_{name}")
        command.add_argument(*flags, default="", metavar="PEM", help="for a server that has TLS")


def tls(given: argparse.Namespace) -> Tls | None:
    files = Tls(given.tls_certificate, given.tls_key, given.tls_ca)
    return files if any(files) else None
