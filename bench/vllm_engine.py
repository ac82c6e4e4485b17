"""A vLLM engine in this process, on a MoE model with random weights."""

import argparse
import json
import os
import random
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

Json = dict[str, Any]

BATCHES = (1, 16, 128)
_PROMPT_TOKENS = 32
_COMMON: Json = {
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_MODELS: dict[str, Json] = {
    # Eight layers of Qwen3-30B-A3B.
    "qwen3": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 8,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "num_experts": 128,
        "moe_intermediate_size": 768,
    },
    # Four MoE layers of DeepSeek-V3: the whole router, and an eighth of the heads, the vocabulary
    # and the experts' width.
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": 4,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 1,
        "vocab_size": 129280 // 8,
        "hidden_size": 7168,
        "num_attention_heads": 128 // 8,
        "num_key_value_heads": 128 // 8,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 2048 // 8,
    },
}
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
    """With a `model`, the user has no choice of one."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if model:
        made.set_defaults(model=model)
    else:
        made.add_argument("--model", required=True, choices=_MODELS)
    for name, meaning in (("config", "fields of config.json"), ("engine", "arguments of vllm.LLM")):
        made.add_argument(
            f"--{name}", type=_json_object, default={}, metavar="JSON", help=f"other {meaning}"
        )
    return made


def model_config(options: argparse.Namespace) -> Json:
    return {**_COMMON, **_MODELS[options.model], **options.config}


def _randomize(model: torch.nn.Module) -> None:
    """Keeps activations near 1, so that tokens spread over the experts.

    The output's logits are tiny, so a seed alone decides a sampled token, the same in every run.
    """
    for name, weight in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))  # A worker may have only some of them.
        if name.endswith("bias"):
            weight.data.normal_(std=0.01)
        elif weight.ndim < 2:
            weight.data.fill_(1)
        elif "embed_tokens" in name:
            weight.data.normal_()
        else:
            weight.data.normal_(std=1e-7 if "lm_head" in name else weight.shape[-1] ** -0.5)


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
        self.config = model_config(options)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        os.environ.update(
            MOEROUTE_VLLM="" if mode == "stock" else mode,
            VLLM_BATCH_INVARIANT="0",
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
            VLLM_CACHE_ROOT=str(self.folder / "cache"),
            VLLM_NO_USAGE_STATS="1",
        )
        import vllm

        self._vllm = vllm
        length, most = _PROMPT_TOKENS + steps + 1, max(batches)
        arguments = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "moe_backend": "triton",
            "max_model_len": length,
            "max_num_seqs": most,
            "max_num_batched_tokens": most * _PROMPT_TOKENS + length,
            "enable_prefix_caching": False,
            # Both shapes keep at most 2 KiB for a token in a layer.
            "kv_cache_memory_bytes": self.config["num_hidden_layers"] * most * (length + 256) << 11,
            "gpu_memory_utilization": 0.1,
            "compilation_config": {
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": list(batches),
                "inductor_compile_config": dict(_REPEATABLE),
            },
        }
        self.llm = self._start({"model": str(self.folder), **arguments, **more, **options.engine})
        self.llm.collective_rpc("apply_model", args=(_randomize,))

    def _start(self, arguments: Json) -> Any:
        return self._vllm.LLM(**arguments)

    def describe(self) -> str:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
        return f"vLLM {self._vllm.__version__} on {device}"

    def decode(self, batch: int, steps: int, greedy: bool = False) -> list[list[int]]:
        """One prefill, then `steps` decode steps. Gives each sequence's tokens."""
        draw, tokens = random.Random(batch), range(self.config["vocab_size"])
        prompts = [
            {"prompt_token_ids": draw.choices(tokens, k=_PROMPT_TOKENS)} for _ in range(batch)
        ]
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
