"""A folder that has what the manual's commands name."""

import json
import os
import shlex
import sys
from pathlib import Path

import model
import numpy as np
import tokenizers
import torch
import transformers
from deployment import Deployment

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def _write_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(alphabet, range(256), strict=True)), [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)


def write_models(folder):
    """Small ones with random weights. A folder of a model's name takes its place in an engine."""
    deepseek, qwen = folder / "deepseek-ai/DeepSeek-V2-Lite", folder / "Qwen/Qwen3-30B-A3B"
    for each in (deepseek, qwen):
        each.mkdir(parents=True)
        _write_tokenizer(each)
    model.write(deepseek)
    (deepseek / "config.json").write_text(
        json.dumps(model.CONFIG | {"max_position_embeddings": 4096})
    )
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=2,
        vocab_size=256,
        hidden_size=512,
        num_attention_heads=8,
        num_key_value_heads=8,
        max_position_embeddings=64,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=64,
    )
    transformers.Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(qwen)
    qwen.with_name(f"{qwen.name}-FP8").symlink_to(qwen)


def furnish(folder):
    """Gives the environment in which to work there."""
    for name in ("run", "bin", "bench", "deploy", "examples", "tests", "dist"):
        (folder / name).symlink_to(ROOT / name)
    config = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model").mkdir()
    sizes = {"num_hidden_layers": 2, "hidden_size": 2048, "moe_intermediate_size": 768}
    experts = {"model_type": "qwen3_moe", "num_experts": 256, "num_experts_per_tok": 8}
    (folder / "model/config.json").write_text(json.dumps(sizes | experts))
    random = np.random.default_rng(0)
    np.save(folder / "x.npy", random.standard_normal((4, 8), np.float32))
    for name in ("load.npy", "later.npy"):
        np.save(folder / name, random.integers(0, 99, (2, 256)))

    programs = folder / "programs"
    programs.mkdir()
    for name, words in (
        ("python", []),
        ("moeroute", ["-m", "moeroute"]),
        ("pip", ["-m", "pip"]),
        ("sglang", [str(HERE / "sglang_command.py")]),
        ("vllm", [str(HERE / "vllm_command.py")]),
    ):
        (programs / name).write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, *words])} "$@"\n'
        )
        (programs / name).chmod(0o755)
    settings = os.environ | Deployment(folder, folder / "model").settings
    for name in ("CUDA_MPS_PIPE_DIRECTORY", "VLLM_MLA_DISABLE", "VLLM_USE_V2_MODEL_RUNNER"):
        settings.pop(name, None)
    return settings | {
        "PATH": f"{programs}:{settings['PATH']}",
        "PYTHONPATH": f"{folder}/site:{HERE}:{settings['PYTHONPATH']}",
        "PIP_TARGET": f"{folder}/site",
        "KUBECONFIG": f"{folder}/kubeconfig",  # Never the user's own cluster.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # So that a look for a GPU leaves vLLM free to fork.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_SERVER_DEV_MODE": "1",
    }
