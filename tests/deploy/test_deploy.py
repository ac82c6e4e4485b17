"""The files in deploy/, through the tools that read them."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import yaml

import moeroute
from moeroute._cli.serve import SERVER

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS = DEPLOY / "monitoring/alerts.yaml"
PRIVILEGES = re.compile(r"privileged|hostPID|hostIPC|hostNetwork|^ *(pid:|ipc: host)", re.MULTILINE)


def expect_known_flags(arguments):
    usage = subprocess.run([SERVER, "--help"], capture_output=True, text=True, check=False).stdout
    assert arguments[0] == "serve"
    for argument in arguments[1:]:
        assert f"{argument.split('=')[0]} (" in usage


def test_compose():
    text = subprocess.check_output(
        ["docker-compose", "-f", DEPLOY / "compose.yaml", "config"], text=True
    )
    assert not PRIVILEGES.search(text)
    expect_known_flags(yaml.safe_load(text)["services"]["server"]["command"])


def test_the_afd_pair_meets_at_its_ffn_worker():
    command = ["docker-compose", "-f", DEPLOY / "compose.afd.yaml", "config"]
    text = subprocess.check_output(command, env=os.environ | {"IMAGE": "any"}, text=True)
    assert not PRIVILEGES.search(text)
    services = yaml.safe_load(text)["services"]
    pipes = services.pop("mps")["environment"]["CUDA_MPS_PIPE_DIRECTORY"]
    assert sorted(services) == ["attention", "ffn"]
    for role, service in services.items():
        assert service["environment"]["CUDA_MPS_PIPE_DIRECTORY"] == pipes
        assert pipes in [each["target"] for each in service["volumes"]]
        assert service["ipc"] == "service:mps"
        afd = json.loads(service["command"][0].removeprefix("--additional-config="))["afd"]
        assert afd == {"role": role, "host": "ffn", "port": 6269}
        assert service["environment"]["MOEROUTE_AFD"] == "1"


@pytest.mark.parametrize("name", ["sidecar", "daemonset", "service"])
def test_kubernetes(name):
    text = subprocess.check_output(["kustomize", "build", DEPLOY / "kubernetes" / name], text=True)
    assert not PRIVILEGES.search(text)
    (pod,) = (
        each["spec"]["template"]["spec"]
        for each in yaml.safe_load_all(text)
        if "template" in each["spec"]
    )
    containers = {each["name"]: each for each in pod["containers"] + pod.get("initContainers", [])}
    assert pod["securityContext"]["runAsNonRoot"]
    assert all(
        {"cpu", "memory"} <= set(each["resources"]["limits"]) for each in containers.values()
    )
    server = containers["moeroute"]
    expect_known_flags(server["args"])
    assert f"--health=0.0.0.0:{server['readinessProbe']['grpc']['port']}" in server["args"]


def test_one_line_sets_the_uid_of_a_nodes_server_and_its_folder(tmp_path):
    shutil.copytree(DEPLOY / "kubernetes", tmp_path, dirs_exist_ok=True)
    shared = tmp_path / "server/pod.yaml"
    shared.write_text(shared.read_text().replace("runAsUser: 10001", "runAsUser: 1234"))
    text = subprocess.check_output(["kustomize", "build", tmp_path / "daemonset"])
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    assert pod["securityContext"]["runAsUser"] == 1234
    assert pod["initContainers"][0]["env"] == [{"name": "OWNER", "value": "1234"}]


def test_one_name_gives_every_replica():
    text = subprocess.check_output(["kustomize", "build", DEPLOY / "kubernetes/service"])
    specs = {
        (each["kind"], each["metadata"]["name"]): each["spec"] for each in yaml.safe_load_all(text)
    }
    replicas = specs["Service", "moeroute-replicas"]
    assert replicas["clusterIP"] == "None"
    assert replicas["selector"] == specs["Deployment", "moeroute"]["template"]["metadata"]["labels"]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus")
def test_each_alert_fires_on_its_fault():
    command = ["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml")]
    assert "SUCCESS" in subprocess.check_output(command, text=True)


def test_a_real_prometheus_answers_every_query(tmp_path):
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    queries = [
        target["expr"].replace("$__rate_interval", "1m").replace("$instance", ".*")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    queries += re.findall(r"moeroute_\w+(?:{.*?})?", ALERTS.read_text())
    # Each rule is valid, and on this server finds nothing.
    queries += [
        f"absent({rule['expr']})"
        for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        web = f"127.0.0.1:{free.getsockname()[1]}"

    def unanswered(query):
        try:
            with urllib.request.urlopen(
                f"http://{web}/api/v1/query?query={urllib.parse.quote(query)}"
            ) as reply:
                results = json.load(reply)["data"]["result"]
        except OSError:
            return True
        return not results or results[0]["value"][1] == "NaN"

    with (
        moeroute.serve(f"unix:{tmp_path}/s", metrics=0, expert_metrics=True) as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        job = {
            "job_name": "moeroute",
            "scrape_interval": "200ms",
            "static_configs": [{"targets": [server.metrics_address]}],
        }
        (tmp_path / "prometheus.yml").write_text(
            json.dumps({"scrape_configs": [job], "rule_files": [str(ALERTS)]})
        )
        with subprocess.Popen(
            ["prometheus", f"--web.listen-address={web}"], cwd=tmp_path
        ) as prometheus:
            try:
                deadline = time.monotonic() + 60
                while queries and time.monotonic() < deadline:
                    config = moeroute.RouterConfig(num_experts=8, topk=2)
                    router.route(
                        config, np.eye(8, dtype=np.float32), block_size=4, layer=3, ep_size=2
                    )
                    queries = list(filter(unanswered, queries))
                    time.sleep(0.2)
            finally:
                prometheus.terminate()
    assert queries == []
