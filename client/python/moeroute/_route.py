"""`moeroute route`."""

import argparse
import os
from typing import Any

from . import RouterConfig, Tls, _files, _saving, connect, local
from ._files import Array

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


def run(given: argparse.Namespace, tls: Tls | None) -> None:
    config = RouterConfig.from_file(given.config, given.layer)
    flags = {name: name.replace("_", "-") for name in _ARRAYS if getattr(given, name) is not None}
    inputs = {f"--{flag}": getattr(given, name) for name, flag in flags.items()}
    folder = os.path.isdir(given.config)
    inputs["--config"] = os.path.join(given.config, "config.json") if folder else given.config
    _saving.refuse_own_input(given.out, inputs)

    def flat(array: Array) -> Array:
        return array.reshape(-1)

    as_batch = {"logits": lambda array: _as_rows(array, config), "input_ids": flat}
    arrays: dict[str, Any] = {}
    for name, flag in flags.items():
        array = _files.load(flag, getattr(given, name), as_batch.get(name))
        arrays[name] = flat(array) if name in ("bias", "expert_scale") else array
    with connect(given.server, tls=tls) if given.server else local() as router:
        routes = router.route(config, block_size=given.block_size, **arrays)
    outputs = {name: array for name, array in vars(routes).items() if array is not None}
    _saving.save(given.out, outputs)
    print(
        f"routed {len(arrays['logits'])} tokens to {config.topk} of {config.num_experts} experts "
        f"each; wrote {', '.join(outputs)}"
    )
