"""Metrics, logs, `moeroute top` and `moeroute doctor`."""

import json
import time
import urllib.request

import numpy as np
import pytest
import torch
from command_line import command

import moeroute

CONFIG = moeroute.RouterConfig(num_experts=4, topk=2)
LOGITS = np.float32([[3, 2, 0, 0], [3, 0, 2, 0], [3, 2, 0, 0]])  # A load of 3, 2, 1 and 0.


def scrape(address):
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        lines = page.read().decode().splitlines()
    pairs = (
        line.removeprefix("moeroute_").rsplit(" ", 1)
        for line in lines
        if line.startswith("moeroute_")
    )
    return {name: float(value) for name, value in pairs}


def expect_soon(address, expected):
    """A step is counted after it has been answered."""
    deadline = time.monotonic() + 10
    while (
        not expected.items() <= (metrics := scrape(address)).items() and time.monotonic() < deadline
    ):
        time.sleep(0.02)
    assert {name: metrics.get(name) for name in expected} == expected
    return metrics


def test_rpcs_are_counted(start_server, tmp_path, device):
    server = start_server(f"--listen=unix:{tmp_path}/s", "--metrics=0")
    address = server.after("metrics on ")
    assert address.startswith("127.0.0.1:")
    with moeroute.connect(f"unix:{tmp_path}/s") as router:
        routes = router.route(CONFIG, torch.tensor(LOGITS, device=device), block_size=4, layer=7)
        router.align_block_size(routes.ids, num_experts=4, block_size=2)
        with pytest.raises(ValueError, match="device_uuid"):
            moeroute.connect(f"unix:{tmp_path}/s", device_uuid="none").route(CONFIG, LOGITS)
        metrics = expect_soon(
            address,
            {
                'calls_total{method="Route"}': 2,
                'errors_total{code="NOT_FOUND"}': 1,
                "run_seconds_count": 2,
                "queue_seconds_count": 2,
                "aligned_routes_total": 12,
                "aligned_slots_total": 12 + 8,
                'layer_routes_total{experts="4",layer="7"}': 6,
                'layer_imbalance{experts="4",layer="7"}': 2,
                "healthy": 1,
            },
        )
        assert metrics["mapped_bytes"] > 0
        assert not any(name.startswith("expert_") for name in metrics)
    del router, routes
    expect_soon(address, {"calls_in_flight": 0})


@pytest.mark.parametrize("resident", [False, True])
def test_lanes_are_counted_under_replay(tmp_path, device, resident):
    if resident and device == "cpu":
        pytest.skip("needs a lane on a GPU")
    with (
        moeroute.serve(
            f"unix:{tmp_path}/s", resident=resident, metrics=0, expert_metrics=True
        ) as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        plans = [router.plan(CONFIG, block_size=4) for _ in range(2)]
        logits = torch.tensor(LOGITS, device=device)
        with router.lane(plans, max_tokens=3, device=logits.device, timeout_ms=5000) as lane:
            graph = torch.cuda.CUDAGraph() if logits.is_cuda else None
            if graph:
                with torch.cuda.graph(graph):
                    lane.route(plans[1], logits)
            for _ in range(100):
                graph.replay() if graph else lane.route(plans[1], logits)
            expect_soon(
                server.metrics_address,
                {
                    "lanes": 1,
                    "lane_steps_total": 100,
                    "aligned_routes_total": 600,
                    "aligned_slots_total": 1200,
                    'expert_routes_total{expert="1",experts="4",layer="1"}': 200,
                    'layer_routes_total{experts="4",layer="0"}': 0,
                },
            )
        with router.lane(
            plans,
            max_tokens=3,
            device=logits.device,
            sources=1,
            source_timeout_ms=1,
            on_missing="skip",
        ) as lane:
            lane.expect(plans[0], [3], step=0)
            lane.wait()
            expect_soon(server.metrics_address, {"lane_fallbacks_total": 1})
        router.close()
        expect_soon(server.metrics_address, {"lanes": 0, "sessions": 0, "mapped_bytes": 0})


def test_routes_that_an_expert_map_drops_are_not_counted_as_aligned(tmp_path, device):
    with (
        moeroute.serve(f"unix:{tmp_path}/s", metrics=0) as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        plan = router.plan(CONFIG, block_size=4, expert_map=np.int32([-1, 0, -1, -1]))
        logits = torch.tensor(LOGITS, device=device)
        plan.route(logits)
        with router.lane([plan], max_tokens=3, device=logits.device, timeout_ms=5000) as lane:
            lane.route(plan, logits)
            expect_soon(
                server.metrics_address, {"aligned_routes_total": 4, "aligned_slots_total": 8}
            )


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.usefixtures("gpu")
def test_a_scrape_holds_up_no_step_of_an_embedded_server(tmp_path, resident):
    with (
        moeroute.serve(f"unix:{tmp_path}/s", resident=resident, metrics=0) as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        plan, logits = router.plan(CONFIG, block_size=4), torch.tensor(LOGITS, device="cuda")
        with router.lane([plan], max_tokens=3, device="cuda:0", timeout_ms=1000) as lane:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(200):
                    lane.route(plan, logits)
            for _ in range(10):
                graph.replay()
                scrape(server.metrics_address)
                torch.cuda.current_stream().synchronize()
            assert (lane.stats().served, lane.stats().fallbacks) == (2000, 0)


def test_top_shows_and_exports_the_load(tmp_path):
    with (
        moeroute.serve(f"unix:{tmp_path}/s") as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        top = ("top", "--server", server.addresses[0])
        export = (*top, "--export", str(tmp_path / "load.npy"))
        assert "must have counted some load" in command(*export).stderr
        router.route(CONFIG, LOGITS, block_size=4, layer=2)
        screen = command(*top, "--once").stdout
        assert "padding waste 50%" in screen
        assert "slowest client: pid " in screen
        assert "    2     2.00x *=: " in screen
        router.route(moeroute.RouterConfig(num_experts=3, topk=1), LOGITS[:, :3], layer=0)
        assert "--experts must choose among the layers' sizes [3, 4]" in command(*export).stderr
        assert command(*export, "--experts=4").returncode == 0
    assert np.load(tmp_path / "load.npy").tolist() == [[0] * 4, [0] * 4, [3, 2, 1, 0]]


def test_doctor(tmp_path):
    result = command("doctor", "--json")
    findings = {each["name"]: each for each in json.loads(result.stdout)}
    assert result.returncode == 0
    assert findings["GPUs"]["status"] == ("ok" if torch.cuda.is_available() else "limited")
    assert findings["cpu lane round trip"]["detail"].endswith("us, served on cpu")
    assert "installed" in findings["afd-plugin"]["detail"]
    assert all(bool(each["cure"]) == (each["status"] != "ok") for each in findings.values())
    result = command("doctor", "--server", f"unix:{tmp_path}/none")
    assert result.returncode == 1
    assert "failed   server: " in result.stdout


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_log_record_is_one_line_whatever_it_holds(start_server, tmp_path, form):
    server = start_server(f'--listen=unix:{tmp_path}/"\n\x1b{{}}', f"--log-format={form}")
    line = server.process.stdout.readline()
    message = json.loads(line)["message"] if form == "json" else line.strip()
    assert message.endswith(f'listening on unix:{tmp_path}/"\\n\\x1b{{}}')
