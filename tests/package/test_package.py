"""The wheel, the bundle and the image's steps, as users meet them. These download packages."""

import json
import os
import re
import shlex
import shutil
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


def test_the_images_last_stage_in_a_bare_debian_root(tmp_path):
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.skip("needs root and debootstrap")
    run("debootstrap", "--variant=minbase", "bookworm", tmp_path)
    tmp_path.chmod(0o755)
    (tmp_path / "dist").mkdir()
    shutil.copy(WHEEL, tmp_path / "dist")
    # This host's own trust in its package servers.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", tmp_path / "trusted.crt")
    trust = dict.fromkeys(("PIP_CERT", "REQUESTS_CA_BUNDLE"), "/trusted.crt")
    environment = {**os.environ, **trust, "PATH": "/usr/sbin:/usr/bin"}
    stage = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "").rpartition("\nFROM ")[2]
    stage = stage.replace("$MOEROUTE_UID", re.search(r"ARG MOEROUTE_UID=(\d+)", stage)[1])
    steps = re.findall(r"^([A-Z]+) (?:--mount=\S+ +)?(.*)", stage, re.MULTILINE)
    for command in (text for kind, text in steps if kind == "RUN"):
        run("chroot", tmp_path, "sh", "-c", command, env=environment)
    image = dict(steps)
    start = [
        "unshare",
        f"--mount-proc={tmp_path}/proc",  # As a container has it.
        "chroot",
        f"--userspec={image['USER']}",
        tmp_path,
        "env",
        "-i",
        *shlex.split(image["ENV"]),
        *json.loads(image["ENTRYPOINT"]),
    ]
    with subprocess.Popen(
        [*start, *json.loads(image["CMD"])], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert "listening on unix:/run/moeroute/server.sock" in server.stdout.readline()
            assert Path(f"/proc/{server.pid}").stat().st_uid == 10001
            assert "cpu lane round trip" in run(
                *start, "doctor", "--server=unix:/run/moeroute/server.sock"
            )
        finally:
            server.terminate()
    assert server.returncode == 0
