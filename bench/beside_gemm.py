"""What a lane's server costs a large GEMM on the same GPU. Needs torch and a GPU."""

import statistics
import tempfile

import torch

import moeroute

SIZE, LAYERS, REPLAYS = 8192, 20, 15
CONFIG = moeroute.RouterConfig(
    num_experts=256, topk=8, num_expert_group=8, topk_group=4, scoring_func="sigmoid"
)


def time_layers(lane: moeroute.Lane | None, plan: moeroute.Plan) -> float:
    """Microseconds a layer: one route, locally without a lane, and then one GEMM."""
    matrix = torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda")
    product = matrix @ matrix
    logits = torch.randn(16, 256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            lane.route(plan, logits) if lane else plan.route(logits)
            torch.mm(matrix, matrix, out=product)
    times = []
    for _ in range(REPLAYS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1000 * start.elapsed_time(stop) / LAYERS)
    return float(statistics.median(times))


def main() -> None:
    print(f"Microseconds a layer: a route, and a bfloat16 GEMM of {SIZE} cubed")
    print(f"local    {time_layers(None, moeroute.local().plan(CONFIG, block_size=64)):7.0f}")
    for name in ("polled", "resident"):
        with (
            tempfile.TemporaryDirectory() as folder,
            moeroute.serve(f"unix:{folder}/s", resident=name == "resident") as server,
            moeroute.connect(server.addresses[0]) as router,
        ):
            plan = router.plan(CONFIG, block_size=64)
            with router.lane([plan], max_tokens=16, device="cuda:0", timeout_ms=100) as lane:
                print(f"{name:8} {time_layers(lane, plan):7.0f}  {lane.stats()}")


if __name__ == "__main__":
    main()
