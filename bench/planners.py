"""Plans placements for a synthetic workload, beside vLLM's planner if that is installed.

    python bench/planners.py [--svg balance.svg]
    python bench/planners.py --loads first.npy second.npy --slots 40 --ranks 8

Each planner starts from its own placement for the first load. Balance is the mean rank's load over
the busiest's, averaged over the layers. A slot has moved if its rank did not have its expert.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import moeroute

Array = np.ndarray[Any, Any]
Planner = Callable[[Array, Array | None], Array]  # From a load and a placement to the next.


class Outcome(NamedTuple):
    balance: float
    moved: float


def windows(seed: int, layers: int = 58, experts: int = 256) -> list[Array]:
    """A window of four million routes a layer, one more of that traffic, and one after a drift."""
    random = np.random.default_rng(seed)
    taste = random.normal(0, 0.7, (layers, experts))
    drifted = 0.9 * taste + random.normal(0, 0.3, taste.shape)
    odds = [np.exp(each + random.normal(0, 0.02, taste.shape)) for each in (taste, taste, drifted)]
    return [random.multinomial(4_000_000, each / each.sum(1, keepdims=True)) for each in odds]


def judge(load: Array, old: Array, new: Array, ranks: int) -> Outcome:
    shares = [(row / np.bincount(slots))[slots] for row, slots in zip(load, new, strict=True)]
    totals = np.reshape(shares, (len(load), ranks, -1)).sum(2)
    had, has = (each.reshape(len(each), ranks, -1) for each in (old, new))
    moved = (has[..., :, None] != had[..., None, :]).all(-1)
    return Outcome(float((totals.mean(1) / totals.max(1)).mean()), float(moved.mean()))


def ours(slots: int, ranks: int, max_moves: int | None = None) -> Planner:
    router = moeroute.local()
    return lambda load, current: (
        router.rebalance(
            load, num_physical_experts=slots, ep_size=ranks, current=current, max_moves=max_moves
        ).physical_to_logical_map
    )


def vllms(slots: int, ranks: int) -> Planner:
    import torch
    from vllm.distributed.eplb import policy

    def plan(load: Array, current: Array | None) -> Array:
        old = None if current is None else torch.from_numpy(current)
        given = [torch.from_numpy(load), slots, 1, 1, ranks]
        if hasattr(policy, "EplbStats"):  # Later releases.
            given = [policy.EplbStats(*given)]
        return np.asarray(policy.DefaultEplbPolicy().rebalance_experts(*given, old))

    return plan


def milliseconds(plan: Planner, load: Array, current: Array | None) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        plan(load, current)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def draw(path: Path, curve: list[Outcome], points: dict[str, Outcome]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axis = plt.subplots(figsize=(6.5, 3), layout="constrained")
    axis.plot([100 * each.moved for each in curve], [each.balance for each in curve], "C0")
    for number, (name, each) in enumerate(points.items()):
        axis.plot(100 * each.moved, each.balance, f"C{number}o", label=name)
    axis.set(xlabel="% of the experts' weights moved", ylabel="balance after a drift")
    axis.legend(loc="lower right")
    axis.grid(alpha=0.3)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--slots", type=int, default=288)
    parser.add_argument("--ranks", type=int, default=32)
    parser.add_argument("--loads", nargs="+", type=Path, metavar="NPY", help="in their order")
    parser.add_argument("--svg", type=Path, help="draw the last load's balance against the moves")
    options = parser.parse_args()
    sizes = options.slots, options.ranks
    loads = dict(zip(("first", "same traffic", "after a drift"), windows(0), strict=True))
    if options.loads:
        loads = {str(each): np.load(each) for each in options.loads}
    planners = {"moeroute": ours(*sizes)}
    if importlib.util.find_spec("vllm"):
        planners["vLLM"] = vllms(*sizes)
    else:
        print("vLLM is left out: it is not installed.")

    first, *_, last = loads.values()
    points = {}
    print("| Planner | Load | Balance if kept | Planned | Moved | Milliseconds |")
    print("|---|---|--:|--:|--:|--:|")
    for name, plan in planners.items():
        start = plan(first, None)
        for title, load in loads.items():
            current = None if load is first else start
            kept = judge(load, start, start, options.ranks)
            points[name] = new = judge(load, start, plan(load, current), options.ranks)
            cells = [f"{kept.balance:.3f}", f"{new.balance:.3f}", f"{new.moved:.1%}"]
            if current is None:
                cells = ["", cells[1], ""]
            cells.append(f"{milliseconds(plan, load, current):.1f}")
            print(f"| {name}", title, *cells, sep=" | ", end=" |\n")
    larger = np.tile(first, (10, 1))
    print(f"Ten times the layers take moeroute {milliseconds(ours(*sizes), larger, None):.1f} ms.")

    if options.svg:
        start = ours(*sizes)(first, None)
        limits = np.linspace(0, points["moeroute"].moved * start.size, 30).round().astype(int)
        plans = (ours(*sizes, most)(last, start) for most in limits.tolist())
        draw(options.svg, [judge(last, start, each, options.ranks) for each in plans], points)


if __name__ == "__main__":
    main()
