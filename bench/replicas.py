"""How evenly each `replica_choice` loads the ranks, beside the best that any choice could.

    python bench/replicas.py

The traffic is that of planners.py after its drift, on a placement from before it. Balance is the
mean rank's routes over the busiest's, averaged over the layers.
"""

from typing import Any

import numpy as np
from planners import windows

import moeroute

Array = np.ndarray[Any, Any]
SLOTS, RANKS, TOPK = 288, 32, 8


def draw(load: Array, tokens: int, random: np.random.Generator) -> Array:
    """Each token's experts, which are distinct."""
    keys: Array = np.log(load) + random.gumbel(size=(tokens, len(load)))
    return np.argpartition(-keys, TOPK)[:, :TOPK].astype(np.int32)


def routes_by_slot(batches: list[Array], slots: Array, counts: Array, choice: str) -> Array:
    sizes: dict[str, Any] = {"num_physical_experts": SLOTS, "ep_size": RANKS}
    loads = [
        moeroute.local().map_experts(ids, slots, counts, replica_choice=choice, **sizes).load
        for ids in batches
    ]
    return np.asarray(sum(loads))


def least_busiest(by_slot: Array, experts: Array) -> int:
    """Moves routes off the busiest rank, along chains of replicas, until none can be."""
    shares = np.zeros((RANKS, experts.max() + 1), np.int64)
    ranks = np.arange(SLOTS) // (SLOTS // RANKS)
    np.add.at(shares, (ranks, experts), by_slot)
    holds = np.zeros(shares.shape, bool)
    holds[ranks, experts] = True
    while True:
        loads = shares.sum(1)
        reached = [int(loads.argmax())]
        came_by: dict[int, tuple[int, int]] = {}
        for rank in reached:
            for other, expert in np.argwhere(holds & (shares[rank] > 0)).tolist():
                if other not in reached:
                    reached.append(other)
                    came_by[other] = rank, expert
        end = min(reached, key=loads.__getitem__)
        if loads[end] >= loads.max() - 1:
            return int(loads.max())
        while end in came_by:
            rank, expert = came_by[end]
            shares[end, expert] += 1
            shares[rank, expert] -= 1
            end = rank


def main() -> None:
    first, _, drifted = windows(0)
    placement = moeroute.local().rebalance(first, num_physical_experts=SLOTS, ep_size=RANKS)
    random = np.random.default_rng(0)
    print(
        "| Tokens | `hash` | `least_loaded` | The best | Worst layer | Each rank its own tokens |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for tokens in (128, 1024, 4096):
        rows = []
        for load, experts, slots, counts in zip(drifted, *placement[:3], strict=True):
            ids = draw(load, tokens, random)
            ways = ([ids], "hash"), ([ids], "least_loaded"), (np.split(ids, RANKS), "least_loaded")
            loads = [routes_by_slot(batches, slots, counts, choice) for batches, choice in ways]
            hashed, least, own = (each.reshape(RANKS, -1).sum(1).max() for each in loads)
            rows.append([hashed, least, least_busiest(loads[1], experts), own])
        busiest = np.array(rows)
        cells = [f"{each:.3f}" for each in (tokens * TOPK / RANKS / busiest).mean(0)]
        cells.insert(3, f"+{(busiest[:, 1] / busiest[:, 2]).max() - 1:.1%}")
        print(f"| {tokens:,}", *cells, sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
