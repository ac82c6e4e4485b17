"""The manual's shell commands, a section at a time, as a reader would type them."""

import collections
import functools
import json
import os
import re
import shutil
import subprocess
import urllib.request
from importlib.util import find_spec

import cluster
import home
import numpy as np
import pytest
import torch
from deployment import free_port
from home import ROOT
from reader import until

import moeroute

GPUS = torch.cuda.device_count()
# These come before the tests: they install what the tests use, or start them.
DONE = r"\./run test$|\./run dist --wheel$|python3 -m venv|pip install vllm"
# To keep a line short of time or memory, and its files in its own folder.
SMALLER = {
    r"^\./run bench": "bin/moeroute-bench --sections=limits",
    r"^bin/moeroute-tests$": "bin/moeroute-tests --gtest_filter='*'",
    r"--gtest_filter='\*": "--gtest_filter='*.Grouped*",
    r"pytest tests/.*": "pytest tests/python/test_cuda.py",
    r"peers.py": "peers.py --peers",
    r"examples/afd.py$": "examples/afd.py --random tiny",
    r"vllm_model.py": "vllm_model.py --modes local --steps 4 --config '{\"num_hidden_layers\":2}'",
    r"vllm_gate.py": "vllm_gate.py --tokens 4096",
    r"--model qwen3": '--model qwen3 --engine \'{"attention_backend": "TRITON_ATTN"}\'',
    r"--model deepseek": '--model deepseek --engine \'{"attention_backend": "TRITON_MLA"}\'',
    r"seqs 64": "seqs 4",
    r"bytes 4G": "bytes 64M",
    r"(/tmp|dist)/(mps|example)": r"$PWD/\2",
}
# What lines print that go on until they are stopped, once they are ready.
READY = {
    r"moeroute serve": "listening on",
    r"moeroute top": r"so far",
    r"serve ffn": "",
    r"(\S+ )?vllm serve|serve attention": "Application startup complete",
    r"MOEROUTE_SGLANG": "ready to roll",
    r"docker compose": "exited with code 0",
}
# What others must print.
PRINTS = {
    r"\./run demo": "match",
    r"moeroute (doctor|advise|balance|route)|grpcurl": r"\w",
    r"curl ": '"finish_reason":"length"',
    r".*examples/afd.py": "match the single-process model",
    r".*example/client": "token 0: expert 1",
    r".*vllm_model.py": "layers whose alignment it runs: 2",
    r".*moeroute-tests": r"PASSED  \] [1-9]",
    r"kubectl apply": "created",
}


def has_an_engine():
    command = ["docker", "info"]
    return shutil.which("docker") and not subprocess.run(command, capture_output=True).returncode


def builds():
    return "MOEROUTE_TEST_BUILDS" in os.environ


NEEDS = (
    (r"\./run (demo|dist)", "a build of its own: ./run test package", builds),
    (
        r"docker ",
        "a container engine, and ./run test package",
        lambda: builds() and has_an_engine(),
    ),
    (r"vllm", "vLLM, which is not installed", lambda: find_spec("vllm")),
    (r"MOEROUTE_SGLANG", "SGLang, which is not installed", lambda: find_spec("sglang")),
    (r"MOEROUTE_AFD", "afd-plugin, which is not installed", lambda: find_spec("afd_plugin")),
    (r"--graphs|CUDA_MPS|sanitizer|bench/", "a GPU, and this machine has none", lambda: GPUS),
    (r"tensor-parallel-size 8", f"8 GPUs, and this machine has {GPUS}", lambda: GPUS >= 8),
    (r"bin/moeroute|run bench", "the bundle's programs", (ROOT / "bin").exists),
    (r"deploy/", "the checkout", (ROOT / "deploy").exists),
    *(
        (pattern, f"{program} on the PATH", functools.partial(shutil.which, program))
        for pattern, program in (
            ("grpcurl", "grpcurl"),
            ("kubectl", "kube-apiserver"),
            ("nvidia-cuda-mps", "nvidia-cuda-mps-control"),
            ("sanitizer", "compute-sanitizer"),
        )
    ),
)


def sections():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for text in re.split(r"^##+ ", page.read_text(), flags=re.MULTILINE):
            blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
            blocks = re.sub(r" +# .*", "", blocks).replace("\\\n", "")
            lines = re.findall(r"\w+\(\) {\n[\s\S]*?\n}|.+", blocks)  # A function is one.
            if lines := [each for each in lines if not re.match(DONE, each)]:
                heading = re.sub(r"\W+", "_", text.splitlines()[0]).strip("_")
                yield pytest.param(lines, id=f"{page.stem}-{heading}")


def skip_without_needs(text):
    for pattern, what, is_there in NEEDS:
        if re.search(pattern, text) and not is_there():
            pytest.skip(f"needs {what}")


def first(table, line):
    return next((value for pattern, value in table.items() if re.match(pattern, line)), None)


def follow(reader, line, ports):
    line = re.sub(r"^\S+ (vllm|sglang) serve .*", r"\g<0> --port 8000", line.removesuffix(" &"))
    line = re.sub(r"\b(800[01]|6269|9464|50051)\b", lambda port: ports[port[0]], line)
    for pattern, smaller in SMALLER.items():
        line = re.sub(pattern, smaller, line)
    if line.startswith("echo quit"):
        reader.stop_jobs()
    if (ready := first(READY, line)) is not None:
        reader.start(line, ready)
    else:
        assert re.search(first(PRINTS, line) or "", reader.run(line)), line


def post(port, path, **body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=600) as reply:
        return json.load(reply)


def start_a_server_with_load(reader, folder, port):
    socket = f"unix:{folder}/moeroute/server.sock"
    reader.start(f"moeroute serve --listen {socket},127.0.0.1:{port}", "listening on 127")
    config = moeroute.RouterConfig.from_file(folder / "config.json")
    moeroute.connect(socket).route(config, np.load(folder / "x.npy"), layer=0, ep_size=2)


@pytest.mark.parametrize("lines", list(sections()))
def test_its_commands_run(lines, folder, request):
    text = "\n".join(lines)
    skip_without_needs(text)
    reader = request.getfixturevalue("reader")
    ports = collections.defaultdict(lambda: str(free_port()))
    if re.search("(vllm|sglang) serve", text):
        home.write_models(folder)
    if re.search("moeroute balance|grpcurl", text):
        start_a_server_with_load(reader, folder, ports["50051"])
    if "kubectl" in text:
        cluster.start(reader, folder)

    for line in lines:
        follow(reader, line, ports)

    if re.search("(VLLM|EPLB)=.* vllm serve|MOEROUTE_SGLANG", text):
        reply = post(ports["8000"], "/v1/completions", prompt="One", max_tokens=3)
        assert reply["usage"]["completion_tokens"] == 3
    if mode := re.search(r"MOEROUTE_VLLM=(\w+)", text):
        (report,) = post(ports["8000"], "/collective_rpc", method="moeroute_report")["results"]
        assert len(report) == 2
        for layer in report.values():
            if mode[1] == "1":
                assert layer["taken"] == ["gate", "topk", "alignment", "combine"]
            else:
                assert layer["lanes"]["served"] > 0
    if "MOEROUTE_SGLANG" in text:
        with urllib.request.urlopen(f"http://127.0.0.1:{ports['8000']}/server_info") as reply:
            (state,) = json.load(reply)["internal_states"]
        taken = ["gate", "topk"] + ["alignment", "combine"] * bool(GPUS)
        assert [layer["taken"] for layer in state["moeroute"].values()] == [taken] * 2
    if "MOEROUTE_AFD" in text:
        # The prompt's 25, and all but the last of the reply's 16.
        assert until(lambda: " 40 recent tokens" in reader.run("moeroute top --once"), 20)
        assert "would exchange through moeroute" in reader.run("moeroute doctor")
    if "CUDA_MPS" in text:
        assert "MPS: in use" in (folder / "log").read_text()


def test_the_program_that_asks_vllm_for_the_report_runs(folder, request):
    skip_without_needs("vllm")
    home.write_models(folder)
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/vllm.md").read_text(), re.DOTALL)
    smaller = re.sub(r"(LLM\(.*)\)", r"\1, max_num_seqs=4, **ENGINE)", program)
    (folder / "report.py").write_text(f"from vllm_command import ENGINE\n{smaller}")
    printed = request.getfixturevalue("reader").run("MOEROUTE_VLLM=local python report.py")
    assert re.findall(r"layers.(\d).mlp.experts': {'taken'", printed) == ["0", "1"]
    assert printed.count("'taken': ['gate', 'topk', 'alignment', 'combine']") == 2


@pytest.mark.parametrize(
    ("name", "restricted"), [("sidecar", True), ("daemonset", False), ("service", True)]
)
def test_kubernetes_takes_each_deployment(name, restricted, folder, request):
    skip_without_needs("kubectl deploy/")
    reader = request.getfixturevalue("reader")
    cluster.start(reader, folder)
    reader.run("kubectl label namespace default pod-security.kubernetes.io/warn=restricted")
    printed = reader.run(f"kubectl apply --validate=strict -k deploy/kubernetes/{name}")
    assert ("would violate PodSecurity" not in printed) == restricted
