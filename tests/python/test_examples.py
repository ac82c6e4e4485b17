import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_demo():
    assert "match" in subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True)


def test_expert_gemm(server):
    assert "matches" in subprocess.check_output(
        [sys.executable, EXAMPLES / "expert_gemm.py", server.unix], text=True
    )


@pytest.mark.parametrize("options", [["--attention=2"], ["--attention=6", "--embed"]])
def test_afd(options):
    command = [sys.executable, EXAMPLES / "afd.py", "--steps=2", *options]
    assert "match the single-process model" in subprocess.check_output(command, text=True)
