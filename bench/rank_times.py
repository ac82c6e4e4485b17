"""Times each choice that `moeroute advise` weighs, rank by rank, and judges its advice.

    python bench/rank_times.py --load dump.pt --config config.json --ep-size 8,32 --tokens 64,4096

It takes that command's flags, and needs vLLM and one GPU. A batch is drawn from the part of the
load that was not planned on, and routed by moeroute. Each rank's share then runs in turn on vLLM's
Triton experts, with random weights of the model's sizes, in block FP8 or bfloat16. A layer takes as
long as its slowest rank. The last line is a fit of all those timings, for `moeroute advise
--costs`.
"""

import argparse
import functools
import math
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

import moeroute
from moeroute._advice import simulation, wording
from moeroute._cli import advise
from moeroute._files.models import Model

Array = np.ndarray[Any, Any]
_GOOD_ENOUGH = 1.05


class Rank:
    """Its kernels are captured for a few sizes, and rows beyond the routes go to no expert."""

    def __init__(self, model: Model, most_slots: int) -> None:
        self._model, inputs, width = model, model.expert_inputs, model.expert_width
        shapes = (most_slots, 2 * width, inputs), (most_slots, inputs, width)
        dtype = torch.float8_e4m3fn if model.weight_bits == 8 else torch.bfloat16
        self._weights = [
            (torch.randn(each, dtype=torch.bfloat16) / 50).to(dtype) for each in shapes
        ]
        self._scales = [
            torch.ones(slots, -(-rows // 128), -(-columns // 128))
            for slots, rows, columns in shapes
        ]
        self._graph = functools.cache(self._capture)
        self._pool = torch.cuda.graph_pool_handle()
        self._states = functools.cache(lambda rows: torch.randn(rows, inputs, dtype=torch.bfloat16))
        self._flush = torch.zeros(1 << 25)
        self.samples: list[tuple[int, int, float]] = []  # Slots that have a route, routes and time.

    def _capture(self, slots: int, rows: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, Any]:
        ids = torch.zeros(rows, 1, dtype=torch.int32)
        options = {
            "global_num_experts": slots + 1,
            "expert_map": torch.tensor([*range(slots), -1]).int(),
        }
        if self._model.weight_bits == 8:
            scales = [each[:slots] for each in self._scales]
            options["quant_config"] = fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128])
        weights = [each[:slots] for each in self._weights]
        call = functools.partial(
            fused_experts, self._states(rows), *weights, torch.ones(rows, 1), ids, **options
        )
        call()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool)
        call()
        graph.capture_end()
        return graph, ids, call

    def microseconds(self, counts: Array) -> float:
        """With a cold cache, as other layers leave it."""
        routes = int(counts.sum())
        rows = 16 * math.ceil(4 * 1.25 ** math.ceil(math.log(max(routes / 64, 1), 1.25)))
        graph, ids, _ = self._graph(len(counts), rows)
        ids[:, 0] = torch.from_numpy(
            np.repeat(np.arange(len(counts) + 1), [*counts, rows - routes])
        )
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._flush.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        self.samples.append((int((counts > 0).sum()), routes, 1000 * start.elapsed_time(end)))
        return self.samples[-1][2]

    def fit(self) -> str:
        """Of the relative errors."""
        slots, routes, times = np.array(self.samples).T
        terms = np.stack([np.ones_like(times), slots, routes], 1) / times[:, None]
        costs = np.linalg.lstsq(terms, np.ones_like(times))[0]
        median, ninth = np.quantile(np.abs(terms @ costs - 1), [0.5, 0.9])
        return (
            f"--costs {','.join(f'{each:.3g}' for each in costs)} fits {len(times)} timings within "
            f"{median:.0%} at the median and {ninth:.0%} at the ninth decile"
        )


def routes_by_slot(logits: Array, topk: int, layout: Array) -> list[Array]:
    """Each rank's, with the engines' way of choosing among replicas."""
    slots, experts = layout[layout >= 0], logits.shape[1]
    router, sizes = moeroute.local(), {"num_physical_experts": len(slots)}
    maps = router.rebalance(
        np.ones((1, experts)), **sizes, ep_size=1, current=slots[None], max_moves=0
    )
    counts = router.route(
        moeroute.RouterConfig(num_experts=experts, topk=topk),
        logits,
        logical_to_physical_map=maps.logical_to_physical_map[0],
        logical_replica_count=maps.logical_replica_count[0],
        num_physical_experts=len(slots),
        record_load=True,
    ).load
    return np.split(counts, np.cumsum((layout >= 0).sum(1))[:-1])


def logits_for(load: Array, topk: int, tokens: int, random: np.random.Generator) -> Array:
    """Their top-k takes each expert about as often as the load's tokens did."""
    chances = np.clip(topk * load / load.sum(), 1e-12, 1 - 1e-6)
    noise = random.logistic(size=(tokens, len(load)))
    logits: Array = (np.log(chances / (1 - chances)) + noise).astype(np.float32)
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    advise.declare(parser)
    parser.add_argument("--layers", type=int, default=8, help="to time, evenly spread")
    given = parser.parse_args()
    setting, ep_sizes, batches = advise.read(given)
    model, random = setting.model, np.random.default_rng(0)
    if not torch.cuda.is_available() or model.weight_bits < 8 or not model.gated:
        parser.error("it needs a GPU, and a model whose experts are gated and have 8 or 16 bits")
    advice = simulation.advise(setting.loads, model, setting.costs, ep_sizes, batches)
    _, (to_plan, to_test) = simulation.split(setting.loads)
    layers = np.linspace(0, len(to_plan) - 1, given.layers).round().astype(int)
    layouts = {
        row.choice: simulation.layout_for(row.choice, to_plan[layers]) for row in advice.rows
    }

    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    rank, good = Rank(model, max(each.shape[2] for each in layouts.values())), 0
    print(f"{torch.cuda.get_device_name()}: microseconds, measured / advised")
    for cell in advice.cells():
        # A small batch's time depends on chance, so more of those are drawn.
        draws = 1 + 255 // cell[0].tokens // 2
        logits = [
            logits_for(to_test[each], model.topk, cell[0].tokens, random)
            for each in layers.repeat(draws)
        ]
        times = [
            np.mean(
                [
                    max(map(rank.microseconds, routes_by_slot(own, model.topk, layout)))
                    for own, layout in zip(
                        logits, layouts[row.choice].repeat(draws, 0), strict=True
                    )
                ]
            )
            for row in cell
        ]
        regret = times[cell.index(wording.best_of(cell))] / min(times)
        good += bool(regret <= _GOOD_ENOUGH)
        shown = (
            f"{'*' * row.best}{row.name} {time:.0f} / {row.microseconds:.0f}"
            for row, time in zip(cell, times, strict=True)
        )
        print(
            f"{cell[0].ep_size} ranks, {cell[0].tokens} tokens, {regret - 1:.1%} over the "
            f"quickest: {'; '.join(shown)}",
            flush=True,
        )
    print(
        f"The advice is within {_GOOD_ENOUGH - 1:.0%} of the quickest in {good} of "
        f"{len(advice.cells())} cells."
    )
    print(rank.fit())


if __name__ == "__main__":
    main()
