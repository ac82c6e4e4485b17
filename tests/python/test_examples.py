import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_demo():
    assert "match" in subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True)


def test_expert_gemm(server):
    assert "matches" in subprocess.check_output(
        [sys.executable, EXAMPLES / "expert_gemm.py", server.unix], text=True
    )
