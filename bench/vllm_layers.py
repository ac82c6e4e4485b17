"""Follows a difference from stock vLLM through a model's layers, for one prompt.

    python bench/vllm_layers.py --model deepseek --quantization fp8

For each layer it gives the share of the tokens that reach the experts with stock's bits, and the
share that take stock's experts. In the row "nudged" moeroute computes nothing: stock's own routing
weights are moved to the next float32 value. That shows how far rounding alone carries.
"""

import argparse
from typing import Any
from unittest import mock

import vllm_engine
from torch import Tensor

from moeroute._engine.layer import Layer
from moeroute._engine.settings import STAGES, Settings

TAKEN = {
    "stock again": (),
    "nudged": (),
    "top-k": ("topk",),
    "all but the gate": STAGES[1:],
    "all": STAGES,
}


def trace(engine: vllm_engine.Engine, name: str, tokens: int) -> list[tuple[Tensor, Tensor]]:
    """Each layer's hidden states and sorted ids."""
    states, ids, own_topk = [], [], Layer.topk
    for layer in Layer.by_name.values():
        layer.settings = Settings("local", leave=frozenset(STAGES) - set(TAKEN[name]))

    def topk(*arguments: Any) -> tuple[Tensor, Tensor]:
        weights, chosen = own_topk(*arguments)
        ids.append(chosen.sort().values)
        return weights.nextafter(2 * weights) if name == "nudged" else weights, chosen

    def keep(_: Any, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        states.append((given[0] if given else named["hidden_states"]).clone())

    hooks = [each.register_forward_pre_hook(keep, with_kwargs=True) for each in engine.runners()]
    with mock.patch.object(Layer, "topk", topk):
        engine.decode(1, 0, prompt=tokens)
    for each in hooks:
        each.remove()
    return list(zip(states, ids, strict=True))[: len(hooks)]


def summary(options: argparse.Namespace) -> list[str]:
    engine = vllm_engine.Engine(options, "local", 1, enforce_eager=True, compilation_config=None)
    stock = trace(engine, "stock again", options.tokens)
    lines = [f"{engine.describe()}: by layer, tokens with stock's bits / with stock's experts"]
    for name in TAKEN:
        shares = (
            " / ".join(
                f"{(a == b).all(1).float().mean():6.1%}" for a, b in zip(ours, theirs, strict=True)
            )
            for ours, theirs in zip(trace(engine, name, options.tokens), stock, strict=True)
        )
        lines.append(f"{name:<18}{'    '.join(shares)}")
    return lines


if __name__ == "__main__":
    parser = vllm_engine.parser(__doc__)
    parser.add_argument("--tokens", type=vllm_engine.positive, default=vllm_engine.PROMPT)
    print(*summary(parser.parse_args()), sep="\n")
