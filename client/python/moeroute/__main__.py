"""The `moeroute` command."""

import argparse
import signal
import sys
import threading
from pathlib import Path

from . import RouterConfig, _files, connect, local, serve


def _serve(arguments: argparse.Namespace) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with serve(arguments.listen, devices=arguments.devices) as server:
        for address in server.addresses:
            print(f"listening on {address}", flush=True)
        stop.wait()


def _route(arguments: argparse.Namespace) -> None:
    config = RouterConfig.from_file(arguments.config, arguments.layer)
    files = {name: getattr(arguments, name) for name in ("logits", "bias", "input_ids", "tid2eid")}
    arrays = {
        name: _files.load(name.replace("_", "-"), file)
        for name, file in files.items()
        if file is not None
    }
    # Captures often keep a batch dimension.
    logits = arrays["logits"]
    if logits.ndim > 0 and logits.shape[-1] == config.num_experts:
        logits = logits.reshape(-1, config.num_experts)
    vectors = {name: arrays[name].reshape(-1) for name in ("bias", "input_ids") if name in arrays}
    with connect(arguments.server) if arguments.server else local() as router:
        routes = router.route(
            config,
            logits,
            vectors.get("bias"),
            input_ids=vectors.get("input_ids"),
            tid2eid=arrays.get("tid2eid"),
            block_size=arguments.block_size,
        )
    outputs = {name: array for name, array in vars(routes).items() if array is not None}
    _files.save(arguments.out, outputs)
    print(
        f"routed {len(logits)} tokens to {config.topk} of {config.num_experts} experts each; "
        f"wrote {', '.join(outputs)}"
    )


def _commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moeroute", description="Mixture-of-Experts routing.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    server = commands.add_parser("serve", help="serve routing until SIGINT or SIGTERM")
    server.set_defaults(run=_serve)
    server.add_argument(
        "--listen",
        type=_commas,
        action="extend",
        metavar="ADDRESSES",
        help="each unix:PATH or HOST:PORT (default: a socket in a private folder)",
    )
    server.add_argument(
        "--devices",
        type=_commas,
        action="extend",
        help="each cuda:N, a GPU's UUID, cpu or cpu:N (default: every GPU, else the CPU)",
    )

    route = commands.add_parser(
        "route",
        help="route logits from a file",
        epilog="An ARRAY is a .npy, .npz or .safetensors file, with :NAME if it holds several.",
    )
    route.set_defaults(run=_route)
    route.add_argument("--config", required=True, help="the model's config.json, or its folder")
    route.add_argument("--layer", type=int, help="the layer, where layers differ")
    route.add_argument("--logits", required=True, metavar="ARRAY", help="[..., experts]")
    route.add_argument("--bias", metavar="ARRAY", help="the layer's e_score_correction_bias")
    route.add_argument("--input-ids", metavar="ARRAY", help="the tokens, for a hash layer")
    route.add_argument("--tid2eid", metavar="ARRAY", help="a hash layer's table")
    route.add_argument("--block-size", type=int, help="also align to blocks of this size")
    route.add_argument("--server", metavar="ADDRESS", help="default: route in this process")
    route.add_argument("--out", required=True, type=Path, help="a .npz or .safetensors file")
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        arguments.run(arguments)
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"moeroute: {error}")


if __name__ == "__main__":
    main()
