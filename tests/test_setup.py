"""The build's set-up. micromamba is downloaded from a local server."""

import functools
import hashlib
import http.server
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

PROGRAM = b"#!/bin/sh\necho micromamba\n"


@pytest.fixture
def find_micromamba(tmp_path):
    (tmp_path / "site/1.0").mkdir(parents=True)
    (tmp_path / "site/1.0/micromamba-linux-64").write_bytes(PROGRAM)
    (tmp_path / "bin").mkdir()
    for name in ("curl", "sha256sum", "chmod", "mv"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever).start()
        environment = {
            "PATH": f"{tmp_path}/bin",
            "HOME": f"{tmp_path}/a home",
            "MOEROUTE_MICROMAMBA_RELEASES": f"http://127.0.0.1:{site.server_port}",
        }

        def run(version, content):
            digest = hashlib.sha256(content).hexdigest()
            pins = f"micromamba_version={version} micromamba_sha256={digest}"
            script = f'source "$0"; {pins} find_micromamba'
            command = [
                shutil.which("bash"),
                "-c",
                script,
                Path(__file__).parents[1] / "bazel/env/env.sh",
            ]
            return subprocess.run(
                command, env=environment, capture_output=True, text=True, check=False
            )

        yield run
        site.shutdown()


def test_it_is_downloaded_once(find_micromamba):
    first, second = find_micromamba("1.0", PROGRAM), find_micromamba("1.0", PROGRAM)
    assert subprocess.check_output([first.stdout.strip()]) == b"micromamba\n"
    assert (second.stdout, second.stderr) == (first.stdout, "")


@pytest.mark.parametrize(
    ("version", "content", "message"),
    [("1.0", b"another", "did NOT match"), ("2.0", PROGRAM, "404")],
)
def test_a_wrong_or_missing_file_is_never_used(find_micromamba, version, content, message):
    for _ in range(2):
        result = find_micromamba(version, content)
        assert (result.returncode != 0, result.stdout) == (True, "")
        assert message in result.stderr


def test_bazel_tracks_the_projects_headers():
    """Otherwise it would keep stale objects after a header changed."""
    run = Path(__file__).parents[1] / "run"
    cache = subprocess.check_output([run, "bazel", "dump", "--action_cache"], text=True)
    assert "kernels/status.h" in cache
