"""`moeroute doctor`."""

import argparse
import json
import subprocess
import sys
import tempfile

from .. import _native
from . import engines
from .serve import SERVER

HELP = "say what this node can do"
_Findings = list[tuple[str, str, str, str]]


def _examine_own_server() -> _Findings:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        address = f"unix:{folder}/server.sock"
        command = [str(SERVER), f"--listen={address}"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server:
            try:
                line = "it printed nothing"
                for line in server.stdout or ():
                    if "listening on" in line:
                        return _native.examine(address)
                return [
                    (
                        "server",
                        "failed",
                        line.strip(),
                        "Start one with --devices=cpu, and name it in --server.",
                    )
                ]
            finally:
                server.terminate()


def declare(command: argparse.ArgumentParser) -> None:
    command.add_argument("--server", metavar="ADDRESS", help="default: one that it starts")
    command.add_argument("--json", action="store_true")


def run(given: argparse.Namespace) -> None:
    findings = _native.examine(None)
    findings += _examine_own_server() if given.server is None else _native.examine(given.server)
    findings += engines.examine()
    if given.json:
        keys = ("name", "status", "detail", "cure")
        print(json.dumps([dict(zip(keys, finding, strict=True)) for finding in findings], indent=2))
    else:
        for name, status, detail, cure in findings:
            print(f"{status:8} {name}: {detail}" + (f"\n{'':8} {cure}" if cure else ""))
    sys.exit(any(status == "failed" for _, status, _, _ in findings))
