"""`moeroute route`."""

import argparse
import os
from pathlib import Path
from typing import Any

from .. import RouterConfig, connect, local
from .._files import reading, writing
from .._files.reading import Array
from . import server_flags

HELP = "route logits from a file"
_ARRAYS = ("logits", "bias", "expert_scale", "input_ids", "tid2eid")


def _as_rows(logits: Array, config: RouterConfig) -> Array:
    """Captures often keep a batch dimension."""
    if logits.dtype.kind != "f" and logits.dtype.name != "bfloat16":
        raise ValueError(f"--logits must hold floating-point numbers, got {logits.dtype}")
    width = config.num_experts + config.num_shared_logits
    if logits.shape[-1:] != (width,):
        raise ValueError(
            f"--logits must have the config's {width} experts as its last dimension, "
            f"got shape {list(logits.shape)}"
        )
    return logits.reshape(-1, width)


def declare(command: argparse.ArgumentParser) -> None:
    command.epilog = (
        "An ARRAY is a .npy, .npz or .safetensors file, with :NAME if it holds several."
    )
    command.add_argument("--config", required=True, help="the model's config.json, or its folder")
    command.add_argument("--layer", type=int, help="the layer, where layers differ")
    command.add_argument("--logits", required=True, metavar="ARRAY", help="[..., experts]")
    command.add_argument("--bias", metavar="ARRAY", help="the layer's e_score_correction_bias")
    command.add_argument("--expert-scale", metavar="ARRAY", help="a factor for each expert")
    command.add_argument("--input-ids", metavar="ARRAY", help="the tokens, for a hash layer")
    command.add_argument("--tid2eid", metavar="ARRAY", help="a hash layer's table")
    command.add_argument("--block-size", type=int, help="also align to blocks of this size")
    server_flags.declare(command, "route in this process")
    command.add_argument("--out", required=True, type=Path, help="a .npz or .safetensors file")


def run(given: argparse.Namespace) -> None:
    config = RouterConfig.from_file(given.config, given.layer)
    flags = {name: name.replace("_", "-") for name in _ARRAYS if getattr(given, name) is not None}
    inputs = {f"--{flag}": getattr(given, name) for name, flag in flags.items()}
    folder = os.path.isdir(given.config)
    inputs["--config"] = os.path.join(given.config, "config.json") if folder else given.config
    writing.refuse_own_input("--out", given.out, inputs.items())

    def flat(array: Array) -> Array:
        return array.reshape(-1)

    as_batch = {"logits": lambda array: _as_rows(array, config), "input_ids": flat}
    arrays: dict[str, Any] = {}
    for name, flag in flags.items():
        array = reading.load(flag, getattr(given, name), as_batch.get(name))
        arrays[name] = flat(array) if name in ("bias", "expert_scale") else array
    with connect(given.server, tls=server_flags.tls(given)) if given.server else local() as router:
        routes = router.route(config, block_size=given.block_size, **arrays)
    outputs = {name: array for name, array in vars(routes).items() if array is not None}
    writing.save(given.out, outputs)
    print(
        f"routed {len(arrays['logits'])} tokens to {config.topk} of {config.num_experts} experts "
        f"each; wrote {', '.join(outputs)}"
    )
