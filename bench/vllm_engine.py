"""A vLLM engine in this process, on a MoE model with random weights or a user's own."""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import shapes
import torch
from shapes import MODELS, QUANTIZATIONS, Json

BATCHES = (1, 16, 128)
PROMPT = 4096
# Inductor otherwise picks kernels by timing them, and would pick others in each run.
_REPEATABLE: Json = {
    "combo_kernels": True,
    "benchmark_combo_kernel": False,
    "deterministic": True,
    "triton.autotune_pointwise": False,
}


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def _json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")
    return value


def parser(description: str | None, model: str | None = None) -> argparse.ArgumentParser:
    """With a `model`, the user has no choice of one, and its experts are Triton's."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if model:
        made.set_defaults(model=model, quantization=None, backend="triton")
    else:
        made.add_argument(
            "--model", required=True, help=f"{', '.join(MODELS)}, or your own, as vLLM takes it"
        )
        made.add_argument(
            "--quantization", choices=QUANTIZATIONS, help="of a model with random weights"
        )
        made.add_argument(
            "--backend", default="auto", help="vLLM's moe_backend; by default its own choice"
        )
    for name, meaning in (("config", "fields of config.json"), ("engine", "arguments of vllm.LLM")):
        made.add_argument(
            f"--{name}", type=_json_object, default={}, metavar="JSON", help=f"other {meaning}"
        )
    return made


def _use_random_weights() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
        shapes.randomize(model)  # Before a back end repacks them.

    register_model_loader("dummy")(
        type("Loader", (DummyModelLoader,), {"load_weights": load_weights})
    )


class Engine:
    """One for each process. `mode` is the plugin's, or "stock"."""

    def __init__(
        self,
        options: argparse.Namespace,
        mode: str,
        steps: int,
        batches: tuple[int, ...] = BATCHES,
        **more: Any,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)

        os.environ.update(
            MOEROUTE_VLLM="" if mode == "stock" else mode,
            VLLM_BATCH_INVARIANT="0",
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
            VLLM_CACHE_ROOT=str(self.folder / "cache"),
            VLLM_NO_USAGE_STATS="1",
        )
        import vllm

        self._vllm = vllm
        arguments = {
            "skip_tokenizer_init": True,
            "moe_backend": options.backend,
            "max_model_len": PROMPT + steps,
            "max_num_seqs": max(batches),
            "max_num_batched_tokens": PROMPT,
            "enable_prefix_caching": False,
            "compilation_config": {
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": list(batches),
                "inductor_compile_config": dict(_REPEATABLE),
            },
        }
        if options.model in MODELS:
            arguments |= self._own_model(options, max(batches) * (steps + 64) + 2 * PROMPT)
        elif options.quantization:
            raise ValueError(
                f"--quantization must go with one of ({', '.join(MODELS)}), got {options.model!r}"
            )
        else:
            arguments |= {"model": options.model, "hf_overrides": options.config}
        self.llm = self._start(arguments | more | options.engine)

    def _own_model(self, options: argparse.Namespace, tokens: int) -> Json:
        config = shapes.config(options.model, options.quantization) | options.config
        (self.folder / "config.json").write_text(json.dumps(config))
        _use_random_weights()
        return {
            "model": str(self.folder),
            "load_format": "dummy",
            # Each shape keeps at most 2 KiB for a token in a layer.
            "kv_cache_memory_bytes": config["num_hidden_layers"] * tokens << 11,
            "gpu_memory_utilization": 0.01,
        }

    def _start(self, arguments: Json) -> Any:
        return self._vllm.LLM(**arguments)

    def describe(self) -> str:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
        return f"vLLM {self._vllm.__version__} on {device}"

    def runners(self) -> list[Any]:
        """Of its MoE layers."""
        (model,) = self.llm.apply_model(lambda model: model)
        return [each for each in model.modules() if hasattr(each, "routed_experts")]

    def decode(
        self, batch: int, steps: int, greedy: bool = False, prompt: int = 1
    ) -> list[list[int]]:
        """One prefill, then `steps` decode steps. Gives each sequence's tokens."""
        draw, tokens = random.Random(batch), range(self.llm.model_config.get_vocab_size())
        prompts = [{"prompt_token_ids": draw.choices(tokens, k=prompt)} for _ in range(batch)]
        sampling = [
            self._vllm.SamplingParams(
                temperature=0 if greedy else 1,
                seed=seed,
                max_tokens=steps + 1,
                ignore_eos=True,
                detokenize=False,
            )
            for seed in range(batch)
        ]
        outputs = self.llm.generate(prompts, sampling, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in outputs]
