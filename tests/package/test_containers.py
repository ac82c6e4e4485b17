"""The image under podman, in a store of its own."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
NEEDED = ("podman", "runc", "debootstrap", "micromamba", "podman-compose")
# These also work where systemd does not manage the cgroups, and the hard limits are low.
ENGINE = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, NEEDED)),
    reason=f"needs root and {', '.join(NEEDED)}",
)


def podman(*arguments, **options):
    return subprocess.check_output(["podman", *arguments], text=True, **options).strip()


def await_log(name, text):
    deadline = time.monotonic() + 60
    while text not in (log := podman("logs", name, stderr=subprocess.STDOUT)):
        assert time.monotonic() < deadline, log
        time.sleep(0.2)


@pytest.fixture(scope="module", autouse=True)
def _image(tmp_path_factory):
    home = tmp_path_factory.mktemp("podman")
    (home / "engine.conf").write_text(f'{ENGINE}[network]\nnetwork_config_dir = "{home}"')
    (home / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/store"\nrunroot = '
        f'"/run/{home.name}-{os.getpid()}"'
    )
    base = home / "base"
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", base], check=True)
    # This host's own trust in its package servers, and its micromamba.
    shutil.copy(shutil.which("micromamba"), base / "usr/local/bin")
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", base / "trusted.crt")
    subprocess.run(["tar", "-C", base, "-cf", home / "base.tar", "."], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(home / "engine.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(home / "storage.conf"))
        podman(
            "import",
            *(f"--change=ENV {each}=/trusted.crt" for each in ("PIP_CERT", "MAMBA_SSL_VERIFY")),
            home / "base.tar",
            "docker.io/library/debian:12-slim",
        )
        podman(
            *("build", "--isolation=chroot", "--pull=never", "--tag=moeroute"),
            *("--build-arg=MOEROUTE_GPU=90", f"--file={ROOT}/deploy/Dockerfile", ROOT),
        )
        yield
        podman("pod", "rm", "--all", "--force", "--time=0")
        podman("rm", "--all", "--force", "--time=0")
        podman("rmi", "--all", "--force")


@pytest.fixture
def confined():
    """The flags of containers that share nothing but a folder."""
    return [
        *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--network=none"),
        f"--volume={uuid.uuid4()}:/run/moeroute",
    ]


def start_server(*flags):
    server = podman("run", "--detach", *flags, "moeroute")
    await_log(server, "listening on unix:/run/moeroute/server.sock")
    return server


def expect_a_clean_stop(server):
    podman("stop", server)
    assert podman("inspect", "--format={{.State.ExitCode}}", server) == "0"


def test_a_worker_reaches_the_server(confined):
    server = start_server(*confined)
    assert podman("exec", server, "id", "-u") == "10001"
    doctor = ("doctor", "--json", "--server=unix:/run/moeroute/server.sock")
    findings = {
        each["name"]: each for each in json.loads(podman("run", *confined, "moeroute", *doctor))
    }
    assert findings["cpu lane round trip"]["status"] == "ok"
    expect_a_clean_stop(server)


LARGE = """
import moeroute, numpy as np
router, config = moeroute.connect(), moeroute.RouterConfig(num_experts=64, topk=64)
for tokens in (1 << 20, 1 << 14):
    try:
        print(len(router.route(config, np.zeros((tokens, 64), np.float16), block_size=16).ids))
    except ValueError as error:
        print(error)
"""


def test_a_call_that_its_memory_cannot_hold_is_refused(confined):
    server = start_server(*confined, "--memory=512m", "--memory-swap=512m")
    large, small = podman(
        "run", *confined, "--entrypoint=python3", "moeroute", "-c", LARGE
    ).splitlines()
    assert f"the server's memory limit ({512 << 20})" in large
    assert small == str(1 << 14)
    expect_a_clean_stop(server)


class End:
    def __init__(self, role, confined):
        self._name = f"{role}-{uuid.uuid4()}"
        program = Path(__file__).with_name("exchanging.py").read_text()
        flags = [f"--name={self._name}", "--interactive", "--entrypoint=python3", *confined]
        self._process = subprocess.Popen(
            ["podman", "run", *flags, "moeroute", "-c", program, role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.hear() == "ready"

    def say(self, line):
        print(line, file=self._process.stdin, flush=True)

    def hear(self):
        return self._process.stdout.readline().strip()

    def kill(self):
        podman("kill", self._name)
        self._process.communicate()


def test_an_exchange_goes_on_after_each_side_is_killed(confined):
    def step(number):
        owner.say(number)
        source.say(number)
        return source.hear()

    start_server(*confined)
    owner = End("owner", confined)
    source = End("source", confined)
    assert step(1) == "3.0"
    source.kill()
    source = End("source", confined)
    assert step(2) == "6.0"
    owner.kill()
    source.say(3)
    assert source.hear() == "gone"
    owner = End("owner", confined)
    source.say("rejoin")
    assert step(4) == "12.0"
    owner.kill()
    source.kill()


def test_the_compose_file(tmp_path):
    """With the image that has been built."""
    project = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    for service in project["services"].values():
        del service["build"]
        service["image"] = "localhost/moeroute"
    (tmp_path / "compose.yaml").write_text(yaml.safe_dump(project))
    compose = ["podman-compose", "--project-name=pair", f"--file={tmp_path}/compose.yaml"]
    subprocess.run([*compose, "up", "--detach", "server"], check=True)
    await_log("pair_server_1", "metrics on")
    podman("healthcheck", "run", "pair_server_1")
    assert b"moeroute_healthy 1" in urllib.request.urlopen("http://127.0.0.1:9464/metrics").read()
    subprocess.run([*compose, "up", "--detach", "--no-deps", "--no-recreate", "worker"], check=True)
    await_log("pair_worker_1", "cpu lane round trip")
    assert podman("wait", "pair_worker_1") == "0"
    expect_a_clean_stop("pair_server_1")


def test_the_sidecar_manifest(tmp_path):
    """Podman would wait for a sidecar to end, so there it is an ordinary container."""
    built = subprocess.check_output(["kustomize", "build", ROOT / "deploy/kubernetes/sidecar"])
    pod = yaml.safe_load(built)["spec"]["template"]["spec"]
    pod["containers"][:0] = pod.pop("initContainers")
    for each in pod["containers"]:
        each.update(image="localhost/moeroute", imagePullPolicy="Never")
    whole = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": pod}
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(whole))
    podman("kube", "play", tmp_path / "pod.yaml")
    await_log("pod-moeroute", "health on")
    podman("restart", "pod-worker")  # It has not waited for the server.
    found = podman("exec", "pod-worker", "moeroute", "doctor", pod["containers"][1]["args"][1])
    assert "cpu lane round trip" in found
    podman("stop", "pod-worker")
    assert podman("inspect", "--format={{.State.ExitCode}}", "pod-worker") == "143"
    expect_a_clean_stop("pod-moeroute")


def test_the_soak_under_a_memory_limit(tmp_path):
    flags = "--rm --user=0 --network=host --volume=/tmp:/tmp --ulimit=nofile=512:512"
    flags += " --ulimit=nproc=4096:4096 --memory=1g --memory-swap=1g"
    server = tmp_path / "server"
    server.write_text(f'#!/bin/sh\nexec podman run {flags} moeroute serve "$@"\n')
    server.chmod(0o755)
    settings = {"MOEROUTE_SERVER": str(server), "MOEROUTE_SERVER_IS_LIMITED": "1"}
    printed = subprocess.check_output(
        [ROOT / "dist/moeroute/bin/moeroute-tests", "--gtest_filter=Soak.AServerThatIsShort*"],
        env={"MOEROUTE_SOAK_CALLS": "100000"} | os.environ | settings,
        text=True,
    )
    print(printed)
    assert "[  PASSED  ] 1 test." in printed
