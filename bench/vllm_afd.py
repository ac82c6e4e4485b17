"""Times a DeepSeek-shaped model's decode step, whole and split by afd-plugin.

    python bench/vllm_afd.py    # On one GPU, under MPS.
    python bench/vllm_afd.py --gpus 0 1 --modes moeroute halves nccl

It needs vLLM and afd-plugin, and downloads nothing: the weights are random.

whole     one process, with MOEROUTE_VLLM=local
moeroute  an attention worker and an FFN worker, with MOEROUTE_AFD=1
halves    the same, with two micro-batches, each of the batch's size. The FFN worker has MPS's lower
          priority, unless CUDA_MPS_CLIENT_PRIORITY is set.
nccl      the two workers with afd-plugin's own connector and vLLM's routing, which needs two GPUs

step      the median time of a decode step's CUDA graph, in the attention worker
more      this step less the whole model's, for each layer
routing   the median time on the FFN worker's stream from when it has a layer's tokens to the routed
          experts' first kernel, under the profiler
ahead     the share of the timed steps' routes that the server had ready
agree     the share of greedy tokens that are the whole model's, among those that follow the same
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from typing import Any

import vllm_engine
import vllm_model
from shapes import MODELS, Json
from timeline import Ends, Profile, Stretch
from vllm_engine import BATCHES, Engine

_AFTER_THE_TOKENS = Ends(opening="MergeCall")
_HALVES = {"enable_dbo": True, "dbo_decode_token_threshold": 2}
_own: Json = {}  # In a worker's process: its engine, and its profile.


class FfnEngine(Engine):
    """Only the worker, since the attention side drives it."""

    def _start(self, arguments: Json) -> Any:
        from vllm.v1.executor import Executor

        config = self._vllm.EngineArgs(**arguments).create_engine_config()
        return Executor.get_class(config)(config)

    def serve(self) -> None:
        self.llm.collective_rpc("start_ffn_server_loop")
        threading.Thread(target=self._stop_on_an_error, daemon=True).start()

    def _stop_on_an_error(self) -> None:
        try:
            while True:
                time.sleep(1)
                self.llm.collective_rpc("raise_ffn_loop_error_if_any")
        finally:
            self.stop()

    def stop(self) -> None:
        self.llm.collective_rpc("stop_ffn_server_loop")


def _batches(mode: str) -> tuple[int, ...]:
    return tuple(each * (2 if mode == "halves" else 1) for each in BATCHES)


def _start(options: argparse.Namespace, mode: str, role: str | None) -> None:
    os.environ.update(
        MOEROUTE_AFD=str(int(mode in ("moeroute", "halves"))), VLLM_USE_V2_MODEL_RUNNER="0"
    )
    if (mode, role) == ("halves", "ffn"):
        os.environ.setdefault("CUDA_MPS_CLIENT_PRIORITY", "1")
    more: Json = dict(_HALVES) if mode == "halves" else {}
    if role:
        ranks = {"num_attention_ranks": 1, "num_ffn_ranks": 1}
        more["additional_config"] = {"afd": {"role": role, "port": options.port, **ranks}}
    kind, routing = FfnEngine if role == "ffn" else Engine, "stock" if role else "local"
    steps = max(options.steps, vllm_model.FEW_STEPS)
    _own["engine"] = engine = kind(options, routing, steps, _batches(mode), **more)
    if isinstance(engine, FfnEngine):
        engine.serve()


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_own["engine"], *arguments)


def _routes(engine: Engine) -> tuple[int, int]:
    """How many were ready, and how many there were."""
    lanes = next(iter(engine.llm.collective_rpc("moeroute_report")[0].values()))["lanes"]
    return lanes["served"], sum(lanes.values())


def _begin_profile() -> None:
    _own["profile"] = Profile()


def _end_profile() -> Stretch | None:
    profile: Profile = _own.pop("profile")
    return profile.medians(_AFTER_THE_TOKENS)[0]


@contextlib.contextmanager
def _process(gpu: str) -> Iterator[Callable[..., Future[Any]]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(os.putenv, "CUDA_VISIBLE_DEVICES", gpu)
        yield pool.submit


def _await_starts(starts: list[Future[None]]) -> None:
    for start in as_completed(starts):
        if start.exception():
            for worker in multiprocessing.active_children():
                worker.terminate()  # It would wait for its peer.
        start.result()


def measure(options: argparse.Namespace, mode: str) -> Json:
    with _process(options.gpus[0]) as attention, _process(options.gpus[-1]) as ffn:
        roles = {None: attention} if mode == "whole" else {"ffn": ffn, "attention": attention}
        _await_starts([each(_start, options, mode, role) for role, each in roles.items()])
        ours = mode in ("moeroute", "halves")
        result: Json = {"mode": mode, "step_us": [], "ahead": [], "routing": []}
        result["where"] = attention(_call, Engine.describe).result()
        result["tokens"] = attention(_call, vllm_model.greedy_tokens).result()
        for batch in _batches(mode):
            before = ffn(_call, _routes).result() if ours else None
            timed = attention(_call, vllm_model.step_us, batch, options.steps)
            result["step_us"].append(timed.result())
            if before:
                ready, routes = ffn(_call, _routes).result()
                result["ahead"].append((ready - before[0]) / max(routes - before[1], 1))
        for batch in _batches(mode) if ours else ():
            ffn(_begin_profile).result()
            attention(_call, Engine.decode, batch, vllm_model.FEW_STEPS).result()
            result["routing"].append(ffn(_end_profile).result())
        if mode != "whole":
            ffn(_call, FfnEngine.stop).result()
    return result


def summary(results: list[Json], layers: int, kernels: bool) -> list[str]:
    """The first result is the whole model's."""
    whole = results[0]
    lines = [
        f"{whole['where']}, {layers} layers, in microseconds",
        f"{'mode':9}{'batch':>6}{'step':>10}{'more':>8}{'routing':>9}{'ahead':>7}",
    ]
    for result in results:
        for at, batch in enumerate(BATCHES):
            step = result["step_us"][at]
            more = f"{(step - whole['step_us'][at]) / layers:.1f}"
            lines.append(f"{result['mode']:9}{batch:6}{step:10.1f}")
            lines[-1] += f"{'' if result['mode'] == 'halves' else more:>8}"
            if result.get("routing"):
                stretch = result["routing"][at]
                lines[-1] += f"{f'{stretch.us:.1f}' if stretch else 'unseen':>9}"
                lines[-1] += f"{result['ahead'][at]:7.2f}"
                lines += stretch.lines() if kernels and stretch else []
    for result in results[1:]:
        agree = vllm_model.agreement(result["tokens"], whole["tokens"])
        lines.append(f"{result['mode']}: agree {agree:.3f}")
    return lines


def main() -> None:
    parser = vllm_engine.parser(__doc__, "deepseek")
    modes = ["moeroute", "halves"]
    parser.add_argument("--modes", nargs="+", choices=[*modes, "nccl"], default=modes)
    parser.add_argument(
        "--gpus", nargs=2, default=["0", "0"], metavar=("ATTENTION", "FFN"), help="default: 0 0"
    )
    parser.add_argument("--port", type=vllm_engine.positive, default=6269, help="where they meet")
    options = vllm_model.parse_with_timing(parser)
    if "nccl" in options.modes and len(set(options.gpus)) < 2:
        parser.error(f"--gpus must be two different ones for nccl, got {' '.join(options.gpus)}")

    results = []
    for mode in ("whole", *options.modes):
        results.append(measure(options, mode))
        if options.json:
            options.json.write_text(json.dumps(results))
    layers = (MODELS["deepseek"] | options.config)["num_hidden_layers"]
    print(*summary(results, layers, options.kernels), sep="\n")


if __name__ == "__main__":
    main()
