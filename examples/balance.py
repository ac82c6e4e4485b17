"""The balancing loop on one machine: skewed traffic, its heat map, a rebalance, and even ranks."""

import subprocess
import sys
import tempfile

import numpy as np

import moeroute

LAYERS, EXPERTS, SLOTS, RANKS, TOKENS = 4, 32, 40, 8, 50_000
CONFIG = moeroute.RouterConfig(num_experts=EXPERTS, topk=4)


def command(*arguments: str) -> None:
    print("\n$ moeroute", arguments[0], flush=True)
    subprocess.run([sys.executable, "-m", "moeroute", *arguments], check=True)


def main() -> None:
    random = np.random.default_rng(0)
    tastes = random.normal(0, 0.5, (LAYERS, EXPERTS)).astype(np.float32)
    with (
        tempfile.TemporaryDirectory() as folder,
        moeroute.serve(f"unix:{folder}/server.sock") as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        # Until it is given a placement, each expert has the slot of its own id.
        plans = [
            router.plan(CONFIG, num_physical_experts=SLOTS, ep_size=RANKS, layer=layer)
            for layer in range(LAYERS)
        ]

        def route_and_show() -> None:
            for plan, taste in zip(plans, tastes, strict=True):
                plan.route(taste + random.standard_normal((TOKENS, EXPERTS), np.float32))
            command("top", "--once", "--server", server.addresses[0])

        route_and_show()
        command("balance", "--server", server.addresses[0], "--out", f"{folder}/placement.npz")
        # An engine would first copy the experts' weights to their new slots.
        placement = np.load(f"{folder}/placement.npz")
        for layer, plan in enumerate(plans):
            plan.update(
                logical_to_physical_map=placement["logical_to_physical_map"][layer],
                logical_replica_count=placement["logical_replica_count"][layer],
            )
        route_and_show()


if __name__ == "__main__":
    main()
