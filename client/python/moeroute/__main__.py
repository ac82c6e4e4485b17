"""The `moeroute` command."""

import argparse
import sys
from pathlib import Path

from . import Tls, __version__, _balance, _doctor, _native, _route, _top
from ._program import exec_server


def _tls(arguments: argparse.Namespace) -> Tls | None:
    files = Tls(arguments.tls_certificate, arguments.tls_key, arguments.tls_ca)
    return files if any(files) else None


def _add_server(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument("--server", metavar="ADDRESS", help=f"default: {default}")
    for name in Tls._fields:
        flags = (f"--tls-{name}", f"--tls_{name}")
        command.add_argument(*flags, default="", metavar="PEM", help="for a server that has TLS")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moeroute", description="Mixture-of-Experts routing.")
    parser.add_argument("--version", action="version", version=f"moeroute {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("serve", help="serve routing until SIGINT or SIGTERM")

    route = commands.add_parser(
        "route",
        help="route logits from a file",
        epilog="An ARRAY is a .npy, .npz or .safetensors file, with :NAME if it holds several.",
    )
    route.set_defaults(run=lambda given: _route.run(given, _tls(given)))
    route.add_argument("--config", required=True, help="the model's config.json, or its folder")
    route.add_argument("--layer", type=int, help="the layer, where layers differ")
    route.add_argument("--logits", required=True, metavar="ARRAY", help="[..., experts]")
    route.add_argument("--bias", metavar="ARRAY", help="the layer's e_score_correction_bias")
    route.add_argument("--expert-scale", metavar="ARRAY", help="a factor for each expert")
    route.add_argument("--input-ids", metavar="ARRAY", help="the tokens, for a hash layer")
    route.add_argument("--tid2eid", metavar="ARRAY", help="a hash layer's table")
    route.add_argument("--block-size", type=int, help="also align to blocks of this size")
    _add_server(route, "route in this process")
    route.add_argument("--out", required=True, type=Path, help="a .npz or .safetensors file")

    top = commands.add_parser("top", help="watch a server's expert load and clients")
    top.set_defaults(
        run=lambda given: _top.run(
            given.server, _tls(given), given.interval, given.once, given.export, given.experts
        )
    )
    _add_server(top, "the default socket")
    top.add_argument("--interval", type=float, default=1.0, metavar="SECONDS")
    top.add_argument("--once", action="store_true", help="print the totals, and exit")
    top.add_argument(
        "--export",
        type=Path,
        metavar="NPY",
        help="write the total load as [layers, experts], and exit",
    )
    top.add_argument("--experts", type=int, help="only layers with this many experts")

    balance = commands.add_parser(
        "balance",
        help="plan a placement of experts from their load",
        epilog="An ARRAY is as for route, or a .json file.",
    )
    balance.set_defaults(run=lambda given: _balance.run(given, _tls(given)))
    balance.add_argument("--load", metavar="ARRAY", help="[layers, experts]; default: a server's")
    _add_server(balance, "the default socket")
    balance.add_argument("--experts", type=int, help="only the server's layers with so many slots")
    balance.add_argument("--ep-size", type=int, help="the ranks; default: the server's routes'")
    balance.add_argument(
        "--num-physical-experts",
        type=int,
        help="a layer's slots; default: as many as now, or one for each expert",
    )
    balance.add_argument("--current", metavar="ARRAY", help="an earlier --out, to move little from")
    balance.add_argument("--max-moves", type=int, help="in all layers together")
    balance.add_argument("--num-nodes", type=int, default=1, help="each gets whole groups")
    balance.add_argument("--num-expert-group", type=int, default=1)
    balance.add_argument(
        "--out", type=Path, help="a .safetensors file for vLLM, or .json for SGLang"
    )

    doctor = commands.add_parser("doctor", help="say what this node can do")
    doctor.set_defaults(run=lambda given: sys.exit(_doctor.run(given.server, as_json=given.json)))
    doctor.add_argument("--server", metavar="ADDRESS", help="default: one that it starts")
    doctor.add_argument("--json", action="store_true")
    return parser


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        exec_server(sys.argv[2:])
    arguments = _parser().parse_args()
    try:
        arguments.run(arguments)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        text = str(error).encode(errors="backslashreplace").decode()
        sys.exit(f"moeroute: {_native.printable(text)}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
