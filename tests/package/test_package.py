"""The wheel and the bundle, as users meet them. These download packages."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
(WHEEL,) = ROOT.glob("dist/moeroute-*.whl")
ROUTE = """
import numpy as np
with moeroute.serve("127.0.0.1:0") as server, moeroute.connect(server.addresses[0]) as router:
    print(router.topk_softmax(np.float32([[0, 2, 1]]), topk=2).ids)
"""


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def expect_a_working_install(python, venv, requirement):
    run(python, "-m", "venv", venv)
    run(venv / "bin/pip", "install", requirement, "grpcio")
    for imports in ("grpc, moeroute", "moeroute, grpc"):
        assert run(venv / "bin/python", "-c", f"import {imports}{ROUTE}", cwd=venv) == "[[1 2]]\n"
    assert "cpu lane round trip" in run(venv / "bin/moeroute", "doctor")
    (package,) = venv.glob("lib/python3.??/site-packages/moeroute")
    assert {"routing.proto", "py.typed", "_native.pyi"} <= {file.name for file in package.iterdir()}


@pytest.mark.parametrize("prefix", ["PYTHON311_PREFIX", "CONDA_PREFIX"])
def test_the_wheel(tmp_path, prefix):
    expect_a_working_install(f"{os.environ[prefix]}/bin/python", tmp_path, WHEEL)


@pytest.mark.parametrize("imports", ["torch, grpc, moeroute", "moeroute, torch, grpc"])
def test_the_wheel_beside_other_copies_of_its_libraries(tmp_path, imports):
    """This environment's torch and grpcio load libstdc++, Abseil, Protobuf and gRPC dynamically."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, WHEEL)
    assert run(sys.executable, "-c", f"import {imports}{ROUTE}", cwd=tmp_path) == "[[1 2]]\n"


def test_an_install_from_git(tmp_path):
    """Of the last commit. It builds everything anew."""
    expect_a_working_install(
        f"{os.environ['PYTHON311_PREFIX']}/bin/python", tmp_path, f"git+file://{ROOT}"
    )


def test_an_outside_project_builds_against_the_bundle(tmp_path):
    with tarfile.open(ROOT / "dist/moeroute.tar.gz") as archive:
        archive.extractall(tmp_path / "a folder", filter="data")
    bundle = tmp_path / "a folder/moeroute"
    run(
        "cmake",
        "-GNinja",
        "-S",
        bundle / "examples",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={bundle}",
    )
    assert "NDEBUG" not in (tmp_path / "build.ninja").read_text()
    run("cmake", "--build", tmp_path)
    assert "token 0: expert 1" in run(tmp_path / "client")
