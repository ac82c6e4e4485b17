"""Times a whole MoE model's decode step in vLLM, stock and with moeroute's plugin.

    python bench/vllm_model.py --model qwen3

It needs vLLM and a GPU with about 20 GiB free, and downloads nothing: the weights are random.
Each mode runs in a process of its own, on the same weights and tokens, with Triton experts.

step     the median time of a decode step's CUDA graph, which has no sampling in it
saved    stock's step less this one, for each layer
routing  the median time from the end of a layer's norm to the start of its expert GEMM, under the
         profiler. Shared experts may run beside it.
agree    the share of greedy tokens that are stock's, among those that follow the same tokens
"""

import argparse
import collections
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import vllm_engine
import vllm_timeline
from vllm_engine import BATCHES, Engine, Json

FEW_STEPS = 8
_KINDS = ("equal", "tied", "different")
_HEAD_START_CYCLES = 2_000_000  # About 1 ms, in which the host launches the graph.


def step_us(engine: Engine, batch: int, steps: int) -> float:
    replay, spans = torch.cuda.CUDAGraph.replay, []

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        replay(graph)
        end.record()
        spans.append((start, end))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        engine.decode(batch, steps)
    torch.cuda.synchronize()
    if not steps <= len(spans) <= steps + 2:
        raise RuntimeError(
            f"a decode step must replay one graph, got {len(spans)} replays in {steps} steps"
        )
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in spans))


def routing(engine: Engine, batch: int) -> vllm_timeline.Stretch | None:
    profile = vllm_timeline.Profile()
    engine.decode(batch, FEW_STEPS)
    return profile.median(vllm_timeline.Ends())


def greedy_tokens(engine: Engine) -> list[list[int]]:
    return [tokens for batch in BATCHES for tokens in engine.decode(batch, FEW_STEPS, greedy=True)]


def tally(engine: Engine) -> collections.Counter[str]:
    """The plugin's report, added up over the layers."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in engine.llm.collective_rpc("moeroute_report")[0].values():
        counts.update(f"layers whose {stage} it runs" for stage in layer.get("taken", []))
        counts.update(f"layers where {reason}" for reason in layer.get("left", {}).values())
        counts.update({f"tokens {kind}": layer.get(kind, 0) for kind in _KINDS})
    return counts


def measure(options: argparse.Namespace, mode: str) -> Json:
    engine = Engine(options, mode, max(options.steps, FEW_STEPS))
    before = tally(engine) if mode == "shadow" else collections.Counter()  # vLLM's dummy runs.
    result: Json = {"mode": mode, "where": engine.describe()}
    result["tokens"] = greedy_tokens(engine)
    # The profiler comes last, as it may leave launches slower.
    result["step_us"] = [step_us(engine, batch, options.steps) for batch in BATCHES]
    result["routing"] = [routing(engine, batch) for batch in BATCHES]
    result["report"] = {} if mode == "stock" else dict(tally(engine) - before)
    return result


def agreement(ours: list[list[int]], theirs: list[list[int]]) -> float:
    same = forks = 0
    for left, right in zip(ours, theirs, strict=True):
        equal = [a == b for a, b in zip(left, right, strict=True)]
        same += len(equal) if all(equal) else equal.index(False)
        forks += not all(equal)
    return same / (same + forks)


def summary(results: list[Json], layers: int, kernels: bool) -> list[str]:
    """The first result is stock's."""
    stock = results[0]
    lines = [
        f"{stock['where']}, {layers} layers, in microseconds",
        f"{'mode':8}{'batch':>6}{'step':>10}{'saved':>8}{'routing':>9}",
    ]
    for result in results:
        for at, batch in enumerate(BATCHES):
            step, stretch = result["step_us"][at], result["routing"][at]
            saved = (stock["step_us"][at] - step) / layers
            shown = f"{stretch.us:.1f}" if stretch else "unseen"
            lines.append(f"{result['mode']:8}{batch:6}{step:10.1f}{saved:8.1f}{shown:>9}")
            lines += stretch.lines() if kernels and stretch else []
    for result in results[1:]:
        counts = "".join(f"; {name}: {count}" for name, count in result["report"].items())
        agree = agreement(result["tokens"], stock["tokens"])
        lines.append(f"{result['mode']}: agree {agree:.3f}{counts}")
    return lines


def parse_with_timing(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--steps", type=vllm_engine.positive, default=128, help="to time")
    parser.add_argument("--kernels", action="store_true", help="list the routing's kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and torch finds none")
    return options


def main() -> None:
    parser = vllm_engine.parser(__doc__)
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=("stock", "local", "shadow"),
        default=["local", "shadow"],
        help="to run after stock; name stock again to see the noise",
    )
    options = parse_with_timing(parser)

    results = []
    for mode in ("stock", *options.modes):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, options, mode).result())
        if options.json:
            options.json.write_text(json.dumps(results))
    layers = vllm_engine.model_config(options)["num_hidden_layers"]
    print(*summary(results, layers, options.kernels), sep="\n")


if __name__ == "__main__":
    main()
