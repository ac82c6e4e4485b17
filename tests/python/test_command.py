"""The `moeroute` command, on files as people save them."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

COMMAND = [sys.executable, "-m", "moeroute"]
LOGITS = np.float32([[0, 3, 1, 2], [4, 1, 3, 2]])
BEST = [[1, 3], [0, 2]]


@pytest.fixture
def route(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2})
    )
    np.save("x.npy", LOGITS)

    def run(*arguments):
        defaults = ["--config", "config.json", "--logits", "x.npy", "--out", "routes.npz"]
        return subprocess.run(
            [*COMMAND, "route", *defaults, *arguments], capture_output=True, text=True, check=False
        )

    return run


@pytest.mark.parametrize(
    "array",
    [
        LOGITS,
        LOGITS[None],
        np.asfortranarray(LOGITS),
        *(LOGITS.astype(dtype) for dtype in ("f8", ">f4", "f2", ml_dtypes.bfloat16)),
    ],
)
def test_npy_files(route, array):
    np.save("x.npy", array)
    assert route().stderr == ""
    assert np.load("routes.npz")["ids"].tolist() == BEST


def test_safetensors_with_several_arrays(route):
    safetensors.numpy.save_file(
        {"logits": LOGITS.astype(ml_dtypes.bfloat16), "gate.bias": np.float32([0, 0, 9, 0])},
        "x.safetensors",
    )
    result = route(
        "--logits",
        "x.safetensors",
        "--bias",
        "x.safetensors:gate.bias",
        "--block-size",
        "2",
        "--out",
        "r.safetensors",
    )
    assert result.stderr == ""
    routes = safetensors.numpy.load_file("r.safetensors")
    assert routes["ids"].tolist() == [[2, 1], [2, 0]]
    assert routes["experts_ids"].tolist() == [0, 1, 2, -1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--logits", "config.json"],
            "--logits must be a whole .npy, .npz or .safetensors file, got 'config.json'",
        ),
        (["--logits", "cut.npy"], "--logits must be a whole"),
        (["--logits", "missing.npy"], "No such file"),
        (["--bias", "x.npy"], "bias must have shape [4]"),
        (["--config", "x.npy"], "not valid JSON"),
        (["--server", "unix:nobody"], "server at unix:"),
        (["--out", "missing/routes.npz"], "--out must be a file that can be written"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_output(route, tmp_path, arguments, message):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-3])
    (tmp_path / "routes.npz").write_text("old")
    result = route(*arguments)
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert (tmp_path / "routes.npz").read_text() == "old"


def test_route_through_serve(route):
    with subprocess.Popen(
        [*COMMAND, "serve", "--listen", "127.0.0.1:0", "--devices", "cpu"],
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        result = route("--server", server.stdout.readline().split()[-1])
        server.terminate()
    assert (server.returncode, result.stderr) == (0, "")
    assert np.load("routes.npz")["ids"].tolist() == BEST
