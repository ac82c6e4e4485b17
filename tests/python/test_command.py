"""The `moeroute` command, on files as people save them."""

import io
import json
import os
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


def test_appended_batches_are_all_routed(route):
    with open("x.npy", "ab") as file:
        np.save(file, LOGITS[None, :1])
    assert route().stderr == ""
    assert np.load("routes.npz")["ids"].tolist() == [*BEST, BEST[0]]


def test_out_keeps_a_link_and_its_files_mode(route, tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "routes.npz").symlink_to("private")
    assert route().stderr == ""
    assert (tmp_path / "routes.npz").is_symlink()
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    assert np.load("private")["ids"].tolist() == BEST


def test_out_writes_into_a_pipe(route):
    os.mkfifo("routes.npz")
    with open(os.open("routes.npz", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert route().stderr == ""
        assert np.load(io.BytesIO(pipe.read()))["ids"].tolist() == BEST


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
        (["--logits", "header.npy"], "--logits must be a whole"),
        (["--logits", "huge.npy"], "--logits must be a whole"),
        (["--logits", "flipped.npz"], "--logits must be a whole"),
        (["--logits", "wide.npy"], "4 experts as its last dimension, got shape [1, 2, 5]"),
        (["--logits", "int16.npy"], "--logits must hold floating-point numbers, got int16"),
        (["--bias", "twice.npy"], "it has 2 arrays, one after another"),
        (["--config", "a\nb\x1b[2J"], r"a\nb\x1b[2J"),
        (["--server", "unix:a\nb\x1b[2J"], r"a\nb\x1b[2J"),
        (["--out", "./x.npy"], "--out must not be the file of --logits"),
        (["--config", ".", "--out", "config.json"], "--out must not be the file of --config"),
        (["--logits", "missing.npy"], "No such file"),
        (["--bias", "x.npy"], "bias must have shape [4]"),
        (["--config", "x.npy"], "not valid JSON"),
        (["--server", "unix:nobody"], "server at unix:"),
        (["--out", "missing/routes.npz"], "--out must be a file that can be written"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_output(route, tmp_path, arguments, message):
    whole = (tmp_path / "x.npy").read_bytes()
    np.savez_compressed(packed := io.BytesIO(), logits=LOGITS)
    for name, content in {
        "cut.npy": whole[:-3],
        "header.npy": whole.replace(b"4), }", b"4(, }"),
        "huge.npy": whole.replace(b"4), }" + b" " * 14, b"4" + b"0" * 14 + b"), }"),
        "flipped.npz": packed.getvalue()[:60] + b"\xff" * 8 + packed.getvalue()[68:],
        "twice.npy": whole * 2,
    }.items():
        (tmp_path / name).write_bytes(content)
    np.save("wide.npy", np.zeros((1, 2, 5), np.float32))
    np.save("int16.npy", LOGITS.astype(np.int16))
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
