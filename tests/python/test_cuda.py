"""torch's streams, graphs and allocators."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import moeroute

pytestmark = pytest.mark.usefixtures("gpu")
CONFIG = moeroute.RouterConfig(
    num_experts=256, topk=8, num_expert_group=8, topk_group=4, scoring_func="sigmoid"
)


def expect_the_cpus_bits(routes, logits, **options):
    expected = moeroute.local().route(CONFIG, logits.cpu(), block_size=64, **options)
    for name, array in vars(expected).items():
        assert array is None or torch.equal(getattr(routes, name).cpu(), array), name


def test_a_call_follows_the_current_stream(router):
    logits, later = torch.zeros(64, 256, device="cuda"), torch.randn(64, 256, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        logits.copy_(later)
        expect_the_cpus_bits(router.route(CONFIG, logits, block_size=64), later)


@pytest.mark.parametrize("tokens", [4, 8192])
def test_a_graph_replays_with_new_logits_rows_and_constants(tokens):
    logits = torch.empty(tokens, 256, device="cuda")
    live_rows = torch.zeros(1, dtype=torch.int32, device="cuda")
    plan = moeroute.local().plan(CONFIG, torch.zeros(256, device="cuda"), block_size=64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routes = plan.route(logits, live_rows=live_rows)
    for live in (tokens, 3, 0):
        bias = torch.randn(256)
        plan.update(bias=bias)
        logits.normal_()
        live_rows.fill_(live)
        graph.replay()
        expect_the_cpus_bits(routes, logits, bias=bias, live_rows=live_rows.cpu())


def test_a_remote_call_refuses_capture(server):
    logits = torch.randn(4, 256, device="cuda")
    with moeroute.connect(server.unix) as router, torch.cuda.graph(torch.cuda.CUDAGraph()):
        logits += 1
        with pytest.raises((ValueError, RuntimeError), match="captur"):
            router.route(CONFIG, logits)


def test_an_embedded_server_leaves_a_capture_alone():
    logits, counter, results = torch.randn(4096, 256), torch.zeros(1, device="cuda"), []
    graph = torch.cuda.CUDAGraph()
    with (
        moeroute.serve("127.0.0.1:0") as server,
        moeroute.connect(server.addresses[0]) as router,
        torch.cuda.graph(graph),
    ):
        counter += 1
        caller = threading.Thread(
            target=lambda: results.append(router.route(CONFIG, logits, block_size=64))
        )
        caller.start()
        caller.join()
    graph.replay()
    assert counter.item() == 1
    expect_the_cpus_bits(results[0], logits)


def test_tensors_go_by_ipc_handle_and_are_kept_until_the_server_lets_go(server):
    before = torch.cuda.memory_allocated()
    with moeroute.connect(server.unix) as router:
        router.route(CONFIG, torch.randn(16384, 256, device="cuda"))
        assert torch.cuda.memory_allocated() >= before + 16384 * 256 * 4
    assert torch.cuda.memory_allocated() <= before


def test_expandable_segments_are_staged(server):
    program = f"""
import torch, moeroute
logits = torch.tensor([[0.0, 1.0]], device="cuda")
print(moeroute.connect("{server.unix}").topk_softmax(logits, topk=1).ids.item())
"""
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        == "1\n"
    )
