import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_demo():
    assert "match" in subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True)


def test_expert_gemm(server):
    assert "matches" in subprocess.check_output(
        [sys.executable, EXAMPLES / "expert_gemm.py", server.unix], text=True
    )


@pytest.mark.parametrize("options", [["--attention=2"], ["--attention=6", "--embed"]])
def test_afd(options):
    command = [sys.executable, EXAMPLES / "afd.py", "--random=tiny", "--steps=6", *options]
    assert "match the single-process model" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    "page", ["README", "docs/python", "docs/pytorch", "docs/lanes", "docs/balancing", "docs/models"]
)
def test_the_manuals_programs_run(page, start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    start_server().after("listening on ")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)
    assert programs
    for program in programs:
        exec(program, made := {})
        if "lane" in made and page == "docs/lanes":
            assert (made["routes"].ids[0] >= 0).all()
            assert made["stats"].served + made["stats"].in_line > 0
            assert not any(made["stats"].missed_steps)


def test_balance():
    output = subprocess.check_output([sys.executable, EXAMPLES / "balance.py"], text=True)
    ranks = [float(each) for each in re.findall(r"ranks +([\d.]+)x", output)]
    assert (len(ranks), min(ranks[:4]) > 1.5, max(ranks[4:]) < 1.06) == (8, True, True)
