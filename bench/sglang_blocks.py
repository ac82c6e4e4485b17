"""Times SGLang's MoE blocks under CUDA graphs, stock and with moeroute's plugin.

    python bench/sglang_blocks.py --model deepseek --quantization fp8

It needs SGLang and a GPU. A step is four blocks with random weights, each after SGLang's norm.

layer   the median time of a step, over its blocks
before  the median time from the end of a norm until the first expert GEMM can run, under the
        profiler
after   the same, from the end of the last expert GEMM to the next norm
error   the median token's distance from stock's output of one block, in proportion to that output
"""

import argparse
import fcntl
import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import shapes
import timeline
import torch
import transformers
from timeline import EXPERT_GEMM, NORM, Ends
from torch import Tensor

SIZES = (1, 16, 128, 512, 4096)


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--model", required=True, choices=shapes.MODELS)
    made.add_argument("--quantization", choices=shapes.QUANTIZATIONS)
    made.add_argument("--backend", default="auto", help="SGLang's --moe-runner-backend")
    return made


def _start(options: argparse.Namespace) -> None:
    """What a worker does before it builds a model."""
    os.environ["MOEROUTE_SGLANG"] = "1"  # It serves only the blocks that are given to it.
    from sglang.srt import distributed, plugins, runtime_context
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.server_args import ServerArgs

    plugins.load_plugins()
    backend = options.backend
    if (backend, options.quantization) == ("auto", "mxfp4"):
        backend = "marlin"  # SGLang's choice for gpt-oss on Hopper.
    runtime_context.publish(
        ServerArgs(model_path="dummy", device="cuda", moe_runner_backend=backend),
        role="test",
        ranks=runtime_context.SpawnRanks(world_rank=0),
    )
    initialize_moe_config()
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(
            world_size=1,
            rank=0,
            local_rank=0,
            distributed_init_method=f"file://{folder}/store",
            backend="gloo",
        )
        distributed.initialize_model_parallel(backend="gloo")


def _block(options: argparse.Namespace, number: int) -> Any:
    from sglang.srt import runtime_context
    from sglang.srt.configs.shared_experts import SharedExpertsConfig
    from sglang.srt.layers.quantization import get_quantization_config
    from sglang.srt.models import deepseek_v2, gpt_oss, qwen3_moe

    fields = shapes.config(options.model, options.quantization)
    config = transformers.AutoConfig.for_model(**fields)
    named: shapes.Json = {
        "config": config,
        "layer_id": number,
        "prefix": f"model.layers.{number}.mlp",
    }
    if method := fields.get("quantization_config"):
        method = method | {"packed_modules_mapping": {}}
        named["quant_config"] = get_quantization_config(method["quant_method"]).from_config(method)
    if options.model == "qwen3":
        return qwen3_moe.Qwen3MoeSparseMoeBlock(**named)
    if options.model == "gpt-oss":
        return gpt_oss.GptOssSparseMoeBlock(**named)
    fused = SharedExpertsConfig(num_fused_shared_experts=1)  # As by default.
    with runtime_context.get_model().override(shared_experts=fused):
        return deepseek_v2.DeepseekV2MoE(**named)


class Model(torch.nn.Module):
    """One for each process."""

    def __init__(self, options: argparse.Namespace, layers: int) -> None:
        super().__init__()
        _start(options)
        from sglang.srt.layers.layernorm import RMSNorm
        from sglang.srt.model_loader.utils import set_default_torch_dtype

        self.hidden = shapes.MODELS[options.model]["hidden_size"]
        with set_default_torch_dtype(torch.bfloat16), torch.device("cuda"):
            self.blocks = torch.nn.ModuleList(_block(options, each) for each in range(layers))
            self.norm = RMSNorm(self.hidden)
            shapes.randomize(self)
            for module in list(self.modules()):
                if method := getattr(module, "quant_method", None):
                    method.process_weights_after_loading(module)

    def adopt(self, mode: str) -> None:
        from moeroute._engine import settings
        from moeroute.sglang_plugin import blocks, config, hooks

        chosen = config.read()
        assert chosen
        hooks.wrap_experts("cuda")
        blocks.adopt(self, settings.Settings(mode, leave=chosen.leave))

    def tokens(self, count: int) -> Tensor:
        draw = torch.Generator("cuda").manual_seed(count)
        return torch.randn(count, self.hidden, device="cuda", generator=draw).bfloat16()

    def forward(self, states: Tensor) -> Any:
        states, residual = states.clone(), states.clone()
        for block in self.blocks:
            states, residual = self.norm(states, residual)
            states = block(states)
        return self.norm(states, residual)[0]


def captured(step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """As SGLang captures a batch size, which it runs twice first."""
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode

    graph = torch.cuda.CUDAGraph()
    with model_capture_mode():
        step()
        step()
        with torch.cuda.graph(graph):
            output = step()
    return graph, output


def error(ours: Tensor, theirs: Tensor) -> Tensor:
    """By token, in proportion."""
    errors: Tensor = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1)
    return errors


def _replay_us(graph: torch.cuda.CUDAGraph, steps: int) -> float:
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(steps)]
    for start, end in spans:
        torch.cuda._sleep(200_000)  # So that the host is ahead.
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in spans))


@torch.inference_mode()
def summary(options: argparse.Namespace) -> list[str]:
    with options.lock.open("a") if options.lock else tempfile.TemporaryFile() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        model, graphs, outputs = Model(options, 4), {}, {}
        inputs = {size: model.tokens(size) for size in SIZES}
        for mode in ("stock", "local"):
            if mode == "local":
                model.adopt(mode)
            for size, states in inputs.items():
                outputs[size, mode] = model.blocks[0](states.clone())
                graphs[size, mode] = captured(functools.partial(model, states))[0]
        fcntl.flock(lock, fcntl.LOCK_EX)
        steps = {key: _replay_us(graphs[key], 100) for key in sorted(graphs)}
        lines = [
            f"SGLang {version('sglang')} on {torch.cuda.get_device_name()}, in microseconds",
            f"{'mode':8}{'tokens':>6}{'layer':>10}{'before':>8}{'after':>8}{'error':>9}",
        ]
        for (size, mode), step in steps.items():  # The profiler may leave launches slower.
            profile = timeline.Profile()
            _replay_us(graphs[size, mode], 8)
            ends = profile.medians(Ends(NORM, EXPERT_GEMM), Ends(EXPERT_GEMM, NORM))
            shown = "".join(f"{each.until_idle_us:8.1f}" if each else "  unseen" for each in ends)
            off = error(outputs[size, mode], outputs[size, "stock"]).median()
            lines.append(f"{mode:8}{size:6}{step / len(model.blocks):10.1f}{shown}{off:9.2%}")
            lines += [line for each in ends if options.kernels and each for line in each.lines()]
    return lines


if __name__ == "__main__":
    flags = parser()
    flags.add_argument("--kernels", action="store_true", help="list the routing's kernels")
    flags.add_argument(
        "--lock", type=Path, metavar="FILE", help="runs with the same file are timed one at a time"
    )
    chosen_options = flags.parse_args()
    if not torch.cuda.is_available():
        flags.error("it needs a GPU, and torch finds none")
    print(*summary(chosen_options), sep="\n")
