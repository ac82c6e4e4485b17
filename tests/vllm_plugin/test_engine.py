"""A whole model, in an engine that is another process."""

import json
import os
import subprocess
import sys
from pathlib import Path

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


def test_a_model_generates_and_its_workers_answer_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    (tmp_path / "main.py").write_text(PROGRAM)
    platform = None if torch.cuda.is_available() else HERE / "without_gpu"
    folders = (platform, HERE, os.environ.get("PYTHONPATH"))
    settings = {
        "PYTHONPATH": os.pathsep.join(str(each) for each in folders if each),
        "MOEROUTE_VLLM": "local",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_CACHE_ROOT": str(tmp_path),
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "main.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True, timeout=900)
    served = {"taken": ["gate", "topk", "alignment", "combine"], "left": {}}
    assert json.loads((tmp_path / "result.json").read_text()) == [
        2,
        [None],
        [{f"model.layers.{layer}.mlp.experts": served for layer in range(2)}],
    ]
