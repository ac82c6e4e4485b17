"""From hidden states to aligned routes: the time that each library adds behind a norm kernel.

Each of a graph's layers has its own gate, and the cache is flushed before each replay. Needs a GPU
and torch. A peer that is not installed is left out, and said to be.
"""

import argparse
import functools
import itertools
import statistics

import torch
from gate_chains import CHAINS, SHAPES, Chain, Shape
from peers import CALLS, label_of, print_table, time_call
from torch import Tensor

TOKENS = (1, 16, 64, 128, 1024, 4096)
GRAPHS = 5  # Two captures of the same calls can differ by a microsecond a layer.


def time_layers(chain: Chain | None, hidden: Tensor, weights: Tensor, cache: Tensor) -> float:
    layers = itertools.cycle(weights.unbind())

    def layer() -> None:
        normed = torch.nn.functional.rms_norm(hidden, hidden.shape[1:])
        if chain is not None:
            chain(normed, next(layers))

    layer()  # Some kernels are compiled at their first call.
    return statistics.median(time_call(layer, before_each=cache.zero_) for _ in range(GRAPHS))


def shared_experts(ids: Tensor, expected: Tensor) -> float:
    return float((ids[:, :, None] == expected[:, None, :]).any(2).float().mean())


def time_shape(shape: Shape, peers: list[str]) -> dict[str, dict[int, float]]:
    cache = torch.empty(256 << 20, dtype=torch.uint8)
    weights = torch.randn(CALLS, shape.experts, shape.hidden).bfloat16() * shape.hidden**-0.5
    bias = torch.randn(shape.experts) / 10 if shape.groups > 1 else None
    chains = {}
    for name in peers:
        package, make = CHAINS[name]
        if label := label_of(name, package):
            chains[label] = make(shape, bias)

    rows: dict[str, dict[int, float]] = {label: {} for label in chains}
    for tokens in TOKENS:
        hidden = torch.randn(tokens, shape.hidden).bfloat16()
        time = functools.partial(time_layers, hidden=hidden, weights=weights, cache=cache)
        norm, ours = time(None), chains["moeroute"](hidden, weights[0])
        for label, chain in chains.items():
            # Logits that were rounded to 16 bits change a few of the last picks.
            if (share := shared_experts(chain(hidden, weights[0]), ours)) < 0.85:
                print(f"{label} is left out: it has {share:.0%} of our picks at {tokens} tokens.")
            else:
                rows[label][tokens] = time(chain) - norm
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=CHAINS, default=CHAINS, help="default: all")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and torch finds none")
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    for shape in SHAPES:
        rows = time_shape(shape, list(dict.fromkeys(["moeroute", *arguments.peers])))
        print_table(f"{shape.hidden} x {shape.experts}", rows)


if __name__ == "__main__":
    main()
