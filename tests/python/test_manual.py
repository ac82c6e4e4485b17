"""The manual's shell commands."""

import contextlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import moeroute

ROOT = Path(__file__).parents[2]
# What the others need, or where they run.
ELSEWHERE = {
    r"\./run|cmake |dist/|bin/moeroute-tests|python -m pytest|python3 -m venv|pip ": "the build",
    r"python (bench|examples)/": "test_examples.py, the plugin's tests, or a GPU",
    r".*vllm serve|serve |curl |export ": "vLLM's server, and a GPU",
    r"docker |kubectl ": "a container engine",
    r".*(nvidia-cuda-mps|CUDA_MPS|--resident)|compute-sanitizer": "a GPU",
}


def commands_of(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    blocks = re.sub(r"\\\n|\w+\(\) {\n|^}\n", "", blocks, flags=re.MULTILINE)
    return [each for each in blocks.splitlines() if not re.match("|".join(ELSEWHERE), each)]


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if commands_of(page)
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    Path("config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    np.save("x.npy", random.standard_normal((4, 8), np.float32))
    for name in ("load.npy", "later.npy"):
        np.save(name, random.integers(0, 99, (2, 256)))


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_commands_run(page, start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    server = start_server(f"--listen=unix:{tmp_path}/moeroute/server.sock,127.0.0.1:0")
    unix, tcp = server.after("listening on "), server.after("listening on ")
    config = moeroute.RouterConfig.from_file("config.json")
    moeroute.connect(unix).route(config, np.load("x.npy"), layer=0, ep_size=2)
    for line in commands_of(page):
        line = line.replace("127.0.0.1:50051", tcp).replace("9464", free_port())
        program, *words = shlex.split(line.removesuffix("&"), comments=True)
        command = [sys.executable, "-m", program] if program == "moeroute" else [program]
        if not shutil.which(command[0]):
            pytest.skip(f"needs {program}")
        if words[0] == "serve":
            words.append(f"--listen=unix:{tmp_path}/second")
        with subprocess.Popen([*command, *words], stdout=subprocess.PIPE, text=True) as process:
            if words[0] in ("serve", "top"):  # They go on until they are stopped.
                with contextlib.ExitStack() as stack:
                    stack.callback(process.terminate)
                    assert re.search("listening on|so far", process.stdout.readline()), line
            else:
                assert process.communicate()[0], line
                assert process.returncode == 0, line
