import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import moeroute

CONFIG = moeroute.RouterConfig(num_experts=64, topk=4, scoring_func="sigmoid")


def expect_local(routes, logits, **options):
    expected = moeroute.local().route(CONFIG, logits, block_size=8, **options)
    for name, array in vars(expected).items():
        assert array is None or getattr(routes, name).tolist() == array.tolist(), name
    assert type(routes.ids) is type(logits)


@pytest.fixture
def remote(server):
    with moeroute.connect(server.unix) as router:
        yield router


def test_tensors_of_changing_sizes(remote, device):
    plan = remote.plan(CONFIG, block_size=8)
    with remote.lane(
        [plan], max_tokens=9, device=torch.empty(0, device=device).device, timeout_ms=10_000
    ) as lane:
        for rows in (9, 9, 0, 2):
            logits = torch.randn(rows, 64, device=device)
            expect_local(lane.route(plan, logits), logits)
        assert (lane.stats().served, lane.stats().fallbacks) == (4, 0)
    with pytest.raises(RuntimeError, match="the lane has been closed"):
        lane.wait()


def test_numpy_logits_written_in_place_and_routes_that_outlive_the_lane(remote):
    plan = remote.plan(CONFIG, block_size=8, dtype=ml_dtypes.bfloat16)
    with remote.lane([plan], max_tokens=4) as lane:
        logits = lane.logits(plan, 3)
        logits[:] = np.random.default_rng(0).standard_normal((3, 64))
        lane.submit(plan, logits, live_rows=np.int32([2]))
        routes = lane.wait()
    expect_local(routes, logits, live_rows=np.int32([2]))


@pytest.mark.usefixtures("gpu")
def test_a_torch_graph_goes_on_when_its_server_stops(tmp_path):
    with (
        moeroute.serve(f"unix:{tmp_path}/s") as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        plan = router.plan(CONFIG, block_size=8)
        with router.lane([plan], max_tokens=8, device="cuda:0", timeout_ms=500) as lane:
            logits, live_rows = (
                torch.empty(8, 64, device="cuda"),
                torch.zeros(1, dtype=torch.int32, device="cuda"),
            )
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                routes = lane.route(plan, logits, live_rows=live_rows)
            for live in (8, 3, 5, 1):
                if live == 5:
                    server.close()
                logits.normal_()
                live_rows.fill_(live)
                graph.replay()
                torch.cuda.synchronize()
                expect_local(routes, logits, live_rows=live_rows)
            stats = lane.stats()
            assert (stats.served, stats.fallbacks, stats.server_device) == (2, 2, "cuda:0")


@pytest.mark.usefixtures("gpu")
def test_expandable_segments(server):
    program = f"""
import torch, moeroute
router = moeroute.connect("{server.unix}")
plan = router.plan(moeroute.RouterConfig(num_experts=2, topk=1))
lane = router.lane([plan], max_tokens=1, device="cuda:0", timeout_ms=10_000)
ids = lane.route(plan, torch.tensor([[0.0, 1.0]], device="cuda")).ids
print(ids.item(), lane.stats().served)
"""
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "1 1\n"


@pytest.mark.parametrize("options", [{}, {"on_missing": "skip"}])
def test_a_merged_lane_names_a_source_that_is_missing(remote, options):
    plan = remote.plan(CONFIG, block_size=8)
    logits = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    with (
        remote.lane([plan], max_tokens=3, sources=2, source_timeout_ms=200, **options) as lane,
        remote.join(lane.ticket(0)) as first,
        remote.join(lane.ticket(1)) as second,
    ):
        first.submit(logits[:2], step=0)
        lane.expect(plan, [2, 3], step=0)
        if options:
            expect_local(lane.wait(), logits, live_rows=np.int32([2]))
        else:
            with pytest.raises(TimeoutError, match="step 0, layer 0 lacks source 1"):
                lane.wait()
        assert lane.stats().missing_sources == [1]
        lane.check()

        first.submit(logits[:2], step=1)
        second.submit(logits[2:], step=1)
        lane.expect(plan, [2, 3], step=1)
        expect_local(lane.wait(), logits)
        assert second.stats() == moeroute.SourceStats(late=0, overflowed=0)


def test_ids_are_replayed(remote):
    plan = remote.plan(CONFIG, block_size=8)
    logits = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    ids = np.argsort(logits)[:, : CONFIG.topk]  # The worst.
    with remote.lane([plan], max_tokens=3) as lane:
        expect_local(lane.route(plan, logits, replay_ids=ids), logits, replay_ids=ids)
    with (
        remote.lane([plan], max_tokens=3, sources=1) as lane,
        remote.join(lane.ticket(0)) as source,
    ):
        source.submit(logits, replay_ids=ids, step=0)
        lane.expect(plan, [3], step=0)
        assert lane.wait().ids.tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be cpu or cuda:N, got 'gpu'"),
        ({"device": "cuda:99"}, "device must be one of this process's"),
        ({"on_timeout": "hang"}, r"on_timeout must be one of \(local, invalid\), got 'hang'"),
        ({"on_missing": None}, r"on_missing must be one of \(raise, skip\), got None"),
        ({"source_timeout_ms": None}, "source_timeout_ms must be a number, got None"),
        ({"timeout_ms": float("nan")}, "timeout must be between"),
        ({"max_tokens": 0}, "max_tokens must be between 1 and"),
        ({"plans": [CONFIG]}, "plan must be a Plan, got RouterConfig"),
    ],
)
def test_bad_options(remote, options, message):
    with pytest.raises(ValueError, match=message):
        remote.lane(**{"plans": [remote.plan(CONFIG)], "max_tokens": 4, **options})


@pytest.mark.usefixtures("gpu")
def test_an_embedded_server_serves_queued_replays_of_a_step_that_needs_temporary_memory(tmp_path):
    hidden = torch.randn(300, 128, device="cuda")
    with (
        moeroute.serve(f"unix:{tmp_path}/s") as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        plan = router.plan(CONFIG, gate_weight=torch.randn(64, 128), block_size=8)
        with router.lane([plan], max_tokens=300, device=hidden.device, timeout_ms=2000) as lane:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                lane.route(plan, hidden_states=hidden)
            for _ in range(100):
                graph.replay()
            torch.cuda.synchronize()
            assert (lane.stats().served, lane.stats().fallbacks) == (100, 0)
