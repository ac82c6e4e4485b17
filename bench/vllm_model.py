"""Times a whole MoE model's steps in vLLM, stock and with moeroute's plugin.

    python bench/vllm_model.py --model qwen3 --quantization fp8
    python bench/vllm_model.py --model ./my-checkpoint --backend deep_gemm

It needs vLLM and a GPU. Its own models have random weights, and need about 20 GiB. Each mode runs
in its own process, on the same weights and tokens: decode steps under CUDA graphs, and a prompt.

step    the median time of a step's kernels, without the logits or sampling
saved   stock's step less this one, for each MoE layer
before  the median time from the end of a layer's norm to the start of its first expert GEMM, under
        the profiler. Shared experts may run in it.
after   the same, from the end of the last expert GEMM to the next norm
agree   the share of greedy tokens that are stock's, among those that follow the same tokens
"""

import argparse
import collections
import contextlib
import fcntl
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm_engine
from shapes import Json
from timeline import EXPERT_GEMM, NORM, Ends, Profile, Stretch
from vllm_engine import BATCHES, PROMPT, Engine

FEW_STEPS = 8
SIZES = (*BATCHES, PROMPT)
_KINDS = ("equal", "tied", "rounded", "different")


def step_us(engine: Engine, size: int, steps: int) -> float:
    """A sleep on the GPU, of about 1 or 25 ms, lets the host launch the whole step first."""
    spans = []

    def timed(stock: Callable[..., Any], cycles: int) -> Callable[..., Any]:
        def step(*arguments: Any, **named: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(cycles)
            start.record()
            output = stock(*arguments, **named)
            end.record()
            spans.append((start, end))
            return output

        return step

    if size == PROMPT:
        (model,) = engine.llm.apply_model(lambda model: model)
        with mock.patch.object(model, "forward", timed(model.forward, 50_000_000)):
            for _ in range(steps):
                engine.decode(1, 0, prompt=PROMPT)
    else:
        graph = torch.cuda.CUDAGraph
        with mock.patch.object(graph, "replay", timed(graph.replay, 2_000_000)):
            engine.decode(size, steps)
    torch.cuda.synchronize()
    if not steps <= len(spans) <= steps + 2:
        raise RuntimeError(f"a step must be one graph or call, got {len(spans)} in {steps} steps")
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in spans))


def both_ends(engine: Engine, size: int) -> list[Stretch | None]:
    profile = Profile()
    step_us(engine, size, 3 if size == PROMPT else FEW_STEPS)
    return profile.medians(Ends(NORM, EXPERT_GEMM), Ends(EXPERT_GEMM, NORM))


def greedy_tokens(engine: Engine) -> list[list[int]]:
    return [tokens for batch in BATCHES for tokens in engine.decode(batch, FEW_STEPS, greedy=True)]


def tally(engine: Engine) -> collections.Counter[str]:
    """The plugin's report, added up over the layers."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in engine.llm.collective_rpc("moeroute_report")[0].values():
        counts.update(f"layers whose {stage} it runs" for stage in layer.get("taken", []))
        counts.update(f"layers where {reason}" for reason in layer.get("left", {}).values())
        counts.update({f"tokens {kind}": layer.get(kind, 0) for kind in _KINDS})
        for stage, calls in layer.get("calls", {}).items():
            counts.update({f"calls of {stage} {kind}": count for kind, count in calls.items()})
    return counts


@contextlib.contextmanager
def _holding(lock: Path | None, kind: int) -> Iterator[None]:
    with lock.open("a") if lock else contextlib.nullcontext() as file:
        if file:
            fcntl.flock(file, kind)
        yield


def measure(options: argparse.Namespace, mode: str) -> Json:
    with _holding(options.lock, fcntl.LOCK_SH):
        engine = Engine(options, mode, max(options.steps, FEW_STEPS) + 2)
        before = tally(engine) if mode == "shadow" else collections.Counter()  # vLLM's dummy runs.
        runners = engine.runners()
        method = runners[0].routed_experts.quant_method
        experts = type(method.moe_kernel.fused_experts if method.moe_kernel else method).__name__
        result: Json = {"mode": mode, "where": f"{engine.describe()}, {experts}"}
        result |= {"layers": len(runners), "tokens": greedy_tokens(engine)}
        for size in SIZES:  # Compiles the remaining kernels.
            step_us(engine, size, 2)
    with _holding(options.lock, fcntl.LOCK_EX):
        steps = dict.fromkeys(BATCHES, options.steps) | {PROMPT: FEW_STEPS}
        result["step_us"] = [step_us(engine, size, steps[size]) for size in SIZES]
        # The profiler comes last, as it may leave launches slower.
        result["ends"] = [both_ends(engine, size) for size in SIZES]
    result["report"] = {} if mode == "stock" else dict(tally(engine) - before)
    return result


def agreement(ours: list[list[int]], theirs: list[list[int]]) -> float:
    same = forks = 0
    for left, right in zip(ours, theirs, strict=True):
        equal = [a == b for a, b in zip(left, right, strict=True)]
        same += len(equal) if all(equal) else equal.index(False)
        forks += not all(equal)
    return same / (same + forks)


def summary(results: list[Json], kernels: bool) -> list[str]:
    """The first result is stock's."""
    stock, layers = results[0], results[0]["layers"]
    lines = [
        f"{stock['where']}, {layers} layers, in microseconds",
        f"{'mode':8}{'tokens':>6}{'step':>10}{'saved':>8}{'before':>8}{'after':>8}",
    ]
    for result in results:
        for at, size in enumerate(SIZES):
            step, ends = result["step_us"][at], result["ends"][at]
            saved = (stock["step_us"][at] - step) / layers
            shown = "".join(f"{each.us:8.1f}" if each else "  unseen" for each in ends)
            lines.append(f"{result['mode']:8}{size:6}{step:10.1f}{saved:8.1f}{shown}")
            lines += [line for each in ends if kernels and each for line in each.lines()]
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
        default=["local"],
        help="to run after stock; name stock again to see the noise",
    )
    parser.add_argument(
        "--lock",
        type=Path,
        metavar="FILE",
        help="start the modes side by side; runs with the same file are timed one at a time",
    )
    options = parse_with_timing(parser)

    modes, context = ("stock", *options.modes), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        len(modes) if options.lock else 1, context, max_tasks_per_child=1
    ) as pool:
        results = list(pool.map(measure, [options] * len(modes), modes))
    if options.json:
        options.json.write_text(json.dumps(results))
    print(*summary(results, options.kernels), sep="\n")


if __name__ == "__main__":
    main()
