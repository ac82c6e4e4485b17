"""Each of SGLang's back ends, with its real kernels, in a block of a real model's size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
EVERY_STAGE = ["gate", "topk", "quantize", "alignment", "combine"]
WEIGHTS_ONLY = ["gate", "topk", "alignment", "combine"]

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU, and this machine has none"
)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("flags", "layout", "taken"),
    [
        ("--model qwen3", "auto", WEIGHTS_ONLY),
        ("--model deepseek --quantization fp8", "auto", EVERY_STAGE),
        ("--model gpt-oss --quantization mxfp4", "auto", WEIGHTS_ONLY),
        ("--model qwen3 --quantization int4", "auto", WEIGHTS_ONLY),
        ("--model deepseek --quantization fp8 --backend deep_gemm", "compact", EVERY_STAGE),
        (
            "--model qwen3 --quantization fp8 --backend deep_gemm",
            "masked",
            ["gate", "topk", "quantize", "combine"],
        ),
    ],
)
def test_a_block_gives_sglangs_experts_and_output(tmp_path, flags, layout, taken):
    folders = (str(HERE.parents[1] / "bench"), os.environ.get("PYTHONPATH", ""))
    subprocess.run(
        [sys.executable, HERE / "one_block.py", tmp_path / "found.json", *flags.split()],
        check=True,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(folders), "SGLANG_DEEPGEMM_STANDARD_LAYOUT": layout},
    )
    found = json.loads((tmp_path / "found.json").read_text())
    print(found)
    assert found["report"]["taken"] == taken
    assert found["error_with_padding"] < 0.02
    for step in found["steps"]:
        # Marlin adds its INT4 products with atomics.
        assert step["error_between_runs"] <= (0.02 if "int4" in flags else 0)
        assert step["error_with_their_rounding"] < 0.02
        # SGLang rounds values that tie between two of FP8's either way, and those are 6% apart.
        assert step["error"] < (0.04 if "fp8" in flags else 0.02)
    shadow = found["shadow"]
    assert shadow["different"] == 0 < shadow["equal"]
    assert {stage: calls["different"] for stage, calls in shadow["calls"].items()} == dict.fromkeys(
        taken[2:], 0
    )
