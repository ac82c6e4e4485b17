"""The `moeroute` command. Each subcommand's module has `declare`, for its flags, and `run`."""

import argparse
import signal
import sys

from .. import __version__, _native
from . import advise, balance, doctor, route, serve, top


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        serve.exec_server(sys.argv[2:])
    parser = argparse.ArgumentParser("moeroute", description="Mixture-of-Experts routing.")
    parser.add_argument("--version", action="version", version=f"moeroute {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("serve", help="serve routing until SIGINT or SIGTERM")
    for module in (route, top, advise, balance, doctor):
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.HELP)
        command.set_defaults(run=module.run)
        module.declare(command)
    arguments = parser.parse_args()
    # As a container's first process it would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        arguments.run(arguments)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        text = str(error).encode(errors="backslashreplace").decode()
        sys.exit(f"moeroute: {_native.printable(text)}")
    except KeyboardInterrupt:
        sys.exit(130)
