"""Whole models in SGLang's engine."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

GRANITE = {
    "model_path": "ibm-granite/granite-3.1-1b-a400m-instruct",  # It downloads 2.7 GB.
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "max_total_tokens": 256,
    "disable_overlap_schedule": True,
}
PROMPTS = [{"prompt": "The capital of France is"}, {"prompt": "def fibonacci(n):"}]


def generate(engine, requests, **settings):
    inherited = {name: value for name, value in os.environ.items() if "MOEROUTE" not in name}
    given = map(json.dumps, (engine, requests))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, Path(__file__).with_name("generate.py"), *given],
            cwd=folder,
            env=inherited | settings | {"XDG_RUNTIME_DIR": folder},
            check=True,
            timeout=400,
        )
        return json.loads(Path(folder, "result.json").read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def routes_by_layer(result):
    return re.findall(r"^moeroute_layer_routes_total\{.*\} (\d+)$", result["metrics"], re.M)


def test_the_tokens_are_stocks_and_the_load_is_the_requests():
    stock = generate(GRANITE, PROMPTS)
    ours = generate(GRANITE, PROMPTS, MOEROUTE_SGLANG="1", MOEROUTE_METRICS=free_port())
    assert stock["report"] is None
    assert [each["taken"] for each in ours["report"].values()] == [["gate", "topk"]] * 24
    assert ours["tokens"] == stock["tokens"]
    assert sum(map(len, ours["tokens"])) > 12
    assert "granite" in ours["metrics"]
    assert routes_by_layer(ours) == [str(8 * ours["routed"])] * 24


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and this machine has none")
@pytest.mark.timeout(600)
def test_a_small_qwen3_under_cuda_graphs(tmp_path):
    config = transformers.Qwen3MoeConfig(
        vocab_size=1024, num_hidden_layers=2, moe_intermediate_size=128, head_dim=128
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(
        tmp_path
    )
    engine = {
        "model_path": str(tmp_path),
        "skip_tokenizer_init": True,
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "max_total_tokens": 4096,
        "cuda_graph_max_bs_decode": 2,
        "cuda_graph_max_bs_prefill": 32,
        "disable_overlap_schedule": True,
    }
    requests = [{"input_ids": list(range(length, 2 * length))} for length in (3, 20, 100)]
    modes = [
        {},
        {"MOEROUTE_SGLANG": "shadow"},
        {"MOEROUTE_SGLANG": "1", "MOEROUTE_LEAVE": "gate"},
        {"MOEROUTE_SGLANG": "1", "MOEROUTE_METRICS": free_port()},
    ]
    with ThreadPoolExecutor(len(modes)) as pool:
        stock, shadow, without_gate, ours = pool.map(
            lambda settings: generate(engine, requests, **settings), modes
        )
    print(stock, shadow, without_gate, ours["tokens"])
    assert shadow["tokens"] == stock["tokens"]
    for layer in shadow["report"].values():
        assert layer["different"] == 0 < layer["equal"]
        assert [calls["different"] for calls in layer["calls"].values()] == [0, 0]
    # Random weights leave the likeliest tokens close, so rounding soon forks a sequence.
    assert [each[0] for each in without_gate["tokens"]] == [each[0] for each in stock["tokens"]]
    taken = ["gate", "topk", "alignment", "combine"]
    assert [each["taken"] for each in ours["report"].values()] == [taken] * 2
    assert routes_by_layer(ours) == [str(8 * ours["routed"])] * 2
