"""A whole model, in an engine that is another process."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
PROGRAM = """
import sqlite3  # A conda Python's needs its own libstdc++, so it must come before torch.
import json, torch, vllm

if __name__ == "__main__":
    llm = vllm.LLM(
        ".", load_format="dummy", skip_tokenizer_init=True, dtype="float16", moe_backend="triton",
        max_model_len=16, max_num_seqs=4, max_num_batched_tokens=16, gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=1 << 26,  # Others may share the GPU while it would measure.
        enable_prefix_caching=False, enforce_eager=not torch.cuda.is_available(),
        attention_backend="TRITON_ATTN" if torch.cuda.is_available() else None,
    )
    (output,) = llm.generate(
        {"prompt_token_ids": [1, 2, 3]},
        vllm.SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, detokenize=False),
    )
    calls = [llm.collective_rpc(name) for name in ("moeroute_refresh", "moeroute_report")]
    with open("result.json", "w") as file:
        json.dump([len(output.outputs[0].token_ids), *calls], file)
"""
LOAD = (
    PROGRAM.split("    (output,)")[0]
    + """
    import os, time, urllib.request

    def routes():
        url = f"http://127.0.0.1:{os.environ['MOEROUTE_METRICS']}/metrics"
        lines = urllib.request.urlopen(url).read().decode().splitlines()
        return [line for line in lines if line.startswith("moeroute_layer_routes")]

    time.sleep(2.5)
    before = routes()
    prompts = [{"prompt_token_ids": [1] * length} for length in (3, 1, 5)]
    greedy = vllm.SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, detokenize=False)
    llm.generate(prompts, greedy)
    time.sleep(2.5)
    top = os.popen(f"{os.sys.executable} -m moeroute top --once").read()
    with open("result.json", "w") as file:
        json.dump([before, routes(), top], file)
"""
)
GRANITE = """
import sqlite3
import json, transformers, vllm

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ("The capital of France is", "def fibonacci(n):", "A mixture-of-experts model is")

def expected_tokens(prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    options = {"do_sample": False, "max_new_tokens": 12}
    return [model.generate(each, **options)[0, each.shape[1] :].tolist() for each in prompts]

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    expected = expected_tokens([tokenizer(each, return_tensors="pt").input_ids for each in PROMPTS])
    llm = vllm.LLM(
        NAME, dtype="float32", max_model_len=32, max_num_seqs=1, max_num_batched_tokens=32,
        gpu_memory_utilization=0.1, kv_cache_memory_bytes=1 << 26, enable_prefix_caching=False,
        enforce_eager=True,
    )
    llm.collective_rpc("use_plain_torch")
    greedy = vllm.SamplingParams(max_tokens=12, temperature=0)
    found = [list(llm.generate(each, greedy)[0].outputs[0].token_ids) for each in PROMPTS]
    with open("result.json", "w") as file:
        json.dump([found, expected, llm.collective_rpc("moeroute_report")[0]], file)
"""
SERVED = {"taken": ["gate", "topk", "alignment", "combine"], "left": {}}


def result_of(program, folder, mode="1", **settings):
    (folder / "main.py").write_text(program)
    platform = None if torch.cuda.is_available() else HERE / "without_gpu"
    folders = (platform, HERE, os.environ.get("PYTHONPATH"))
    settings |= {
        "PYTHONPATH": os.pathsep.join(str(each) for each in folders if each),
        "MOEROUTE_VLLM": mode,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_CACHE_ROOT": str(folder),
        "VLLM_NO_USAGE_STATS": "1",
    }
    command = [sys.executable, "main.py"]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True, timeout=900)
    return json.loads((folder / "result.json").read_text())


def test_a_model_generates_and_its_workers_answer_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    assert result_of(PROGRAM, tmp_path, HF_HUB_OFFLINE="1") == [
        2,
        [None],
        [{f"model.layers.{layer}.mlp.experts": SERVED for layer in range(2)}],
    ]


@pytest.mark.parametrize("mode", ["1", ""])
def test_the_load_is_that_of_the_requests_alone(tmp_path, mode):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with tempfile.TemporaryDirectory() as short:
        before, after, top = result_of(
            LOAD, tmp_path, mode, HF_HUB_OFFLINE="1", MOEROUTE_METRICS=port, XDG_RUNTIME_DIR=short
        )
    assert before == []
    assert sorted(after) == [
        f'moeroute_layer_routes_total{{experts="16",layer="{layer}",model="."}} 30'
        for layer in range(2)
    ]
    assert ".: 15 recent tokens" in top


@pytest.mark.timeout(900)
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU's test platform")
def test_a_pretrained_model_generates_transformers_tokens(tmp_path):
    """It downloads 2.7 GB."""
    found, expected, report = result_of(GRANITE, tmp_path)
    assert found == expected
    assert sum(map(len, found)) > 24
    assert list(report.values()) == [SERVED] * 24


@pytest.mark.parametrize(
    ("settings", "detail"),
    [
        ({"MOEROUTE_VLLM": "1"}, "and would use moeroute"),
        ({"MOEROUTE_VLLM": ""}, "MOEROUTE_VLLM is not set"),
        ({"MOEROUTE_VLLM": "1", "VLLM_PLUGINS": "x"}, "VLLM_PLUGINS is 'x'"),
    ],
)
def test_doctor_says_whether_vllm_would_use_the_plugin(settings, detail):
    command = [sys.executable, "-m", "moeroute", "doctor", "--json"]
    findings = json.loads(subprocess.check_output(command, env=os.environ | settings))
    assert next(each for each in findings if each["name"] == "vLLM")["detail"].endswith(detail)
