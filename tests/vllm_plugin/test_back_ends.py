"""Each of vLLM's back ends, with its real kernels, in an engine of one layer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm

HERE = Path(__file__).parent
EVERY_STAGE = ["gate", "topk", "quantize", "alignment", "combine"]
WEIGHTS_ONLY = ["gate", "topk", "alignment", "combine"]

pytestmark = [
    pytest.mark.skipif(
        not torch.cuda.is_available(), reason="needs a GPU, and this machine has none"
    ),
    pytest.mark.skipif(vllm.__version__ == "0.26.0", reason="needs the back ends of a later vLLM"),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("model", "quantization", "backend", "experts", "taken"),
    [
        ("qwen3", "fp8", "deep_gemm", "DeepGemm", EVERY_STAGE),
        ("deepseek", "fp8", "auto", "Triton", EVERY_STAGE),
        ("deepseek", "fp8", "deep_gemm", "DeepGemm", EVERY_STAGE),
        ("qwen3", "int4", "auto", "Humming", WEIGHTS_ONLY),
        ("qwen3", "int4", "marlin", "Marlin", WEIGHTS_ONLY),
        ("gpt-oss", "mxfp4", "auto", "OAITriton", WEIGHTS_ONLY[:3]),
    ],
)
def test_a_block_gives_vllms_experts_and_output(
    tmp_path, model, quantization, backend, experts, taken
):
    attention = "TRITON_MLA" if model == "deepseek" else "TRITON_ATTN"
    command = [sys.executable, HERE / "one_block.py", tmp_path / "found.json", "--model", model]
    command += [
        "--quantization",
        quantization,
        "--backend",
        backend,
        "--engine",
        json.dumps({"attention_backend": attention}),
    ]
    folders = (str(HERE.parents[1] / "bench"), os.environ.get("PYTHONPATH", ""))
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)})
    found = json.loads((tmp_path / "found.json").read_text())
    print(found)
    assert experts in found["experts"]
    assert found["taken"] == taken
    for step in found["steps"]:
        assert step["runs_agree"]
        assert step["error_without_our_gate"] < 0.02
        assert step["error_with_our_gate"] < 0.02
    shadow = found["shadow"]
    assert shadow["different"] == 0 < shadow["equal"]
    assert {stage: calls["different"] for stage, calls in shadow["calls"].items()} == dict.fromkeys(
        taken[2:], 0
    )
