"""A server on a machine that runs short, or where things around it go away."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import moeroute

ROW = np.float32([[0, 2, 1]])


def best(router):
    return router.topk_softmax(ROW, topk=1).ids.item()


def endpoint(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


def scrape(address):
    with urllib.request.urlopen(f"http://{address}/metrics", timeout=20) as reply:
        return reply.read().decode()


def eventually(call):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        with contextlib.suppress(ValueError, ConnectionError):
            return call()
        time.sleep(0.05)
    return call()


@pytest.fixture
def serve(start_server, tmp_path):
    def start(*flags, limits=()):
        listen = f"--listen=unix:{tmp_path}/sockets/s,127.0.0.1:0"
        server = start_server(listen, "--devices=cpu", *flags, prefix=("prlimit", *limits))
        server.unix, server.tcp = server.after("listening on "), server.after("listening on ")
        return server

    return start


@pytest.mark.parametrize(("files", "way"), [(127, "unix"), (128, "unix"), (128, "tcp")])
def test_one_client_too_many_is_refused_and_top_is_not(serve, files, way):
    server = serve(limits=[f"--nofile={files}"])
    address, routers = getattr(server, way), []
    with pytest.raises(ValueError, match=f"limit of {files} open files"):
        routers.extend(moeroute.connect(address) for _ in range(files))
    assert {best(router) for router in routers} == {1}
    top = [sys.executable, "-m", "moeroute", "top", "--once", f"--server={server.unix}"]
    in_sessions = len(routers) if way == "unix" else 0
    assert f"so far: {in_sessions} calls" in subprocess.check_output(top, text=True)
    routers.clear()
    assert best(eventually(lambda: moeroute.connect(address))) == 1


def test_with_no_descriptor_left_a_client_is_told_so(serve):
    server = serve()
    router = moeroute.connect(server.unix)
    assert best(router) == 1
    used = set(map(int, os.listdir(f"/proc/{server.process.pid}/fd")))
    lowest_free = min(set(range(1000)) - used)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (lowest_free, 1000))
    with pytest.raises(ValueError, match="Too many open files"):
        moeroute.connect(server.unix)
    assert best(router) == 1


@pytest.mark.parametrize(("limit", "use"), [("as", "VmSize:"), ("data", "VmData:")])
def test_calls_past_the_memory_limit_are_refused(serve, limit, use):
    server = serve(limits=[f"--{limit}={1 << 30}"])
    router = moeroute.connect(server.tcp)
    logits = np.zeros((200_000, 256), np.float32)
    with pytest.raises(ValueError, match=f"larger than max .* {1 << 27}"):
        router.topk_softmax(logits, topk=8)
    assert (router.topk_softmax(logits[:50_000], topk=2).ids == [0, 1]).all()

    status = Path(f"/proc/{server.process.pid}/status").read_text().split()
    tight = (int(status[status.index(use) + 1]) << 10) + (120 << 20)
    kind = getattr(resource, f"RLIMIT_{limit.upper()}")
    resource.prlimit(server.process.pid, kind, (tight, 1 << 30))
    with pytest.raises(ValueError, match="the server's memory limit"):
        router.topk_softmax(logits[:50_000], topk=2)
    assert best(router) == 1


def test_shared_buffers_leave_addresses_for_requests(serve):
    server = serve(limits=[f"--as={1 << 30}"])
    logits, routers, refusals = np.zeros((16_384, 256), np.float32), [], []
    for _ in range(64):
        routers.append(moeroute.connect(server.unix))
        try:
            routers[-1].topk_softmax(logits, topk=8)
        except ValueError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 56
    assert all("the server's memory limit" in each for each in refusals)
    with pytest.raises(ValueError, match="the server's memory limit"):
        moeroute.connect(server.tcp).topk_softmax(np.zeros((32_768, 256), np.float32), topk=8)
    assert {best(router) for router in routers[:8]} == {1}


def leave_room(server, room):
    status = Path(f"/proc/{server.process.pid}/status").read_text().split()
    tight = (int(status[status.index("VmData:") + 1]) << 10) + room
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (tight, resource.RLIM_INFINITY))


def test_scratch_past_the_memory_limit_is_refused(serve):
    server = serve()
    router, config = moeroute.connect(server.unix), moeroute.RouterConfig(num_experts=64, topk=64)
    logits = np.zeros((1 << 18, 64), np.float16)
    assert best(router) == 1
    leave_room(server, 32 << 20)
    with pytest.raises(ValueError, match=f"the server's memory limit .* got {64 << 20}"):
        router.route(config, logits, block_size=16)
    with pytest.raises(ValueError, match=f"the server's memory limit .* got {64 << 20}"):
        router.align_block_size(np.zeros((1 << 18, 64), np.int32), num_experts=64, block_size=16)
    assert best(router) == 1


def test_a_lanes_step_that_the_server_has_no_memory_for_is_routed_here(serve):
    server = serve()
    router, config = moeroute.connect(server.unix), moeroute.RouterConfig(num_experts=64, topk=64)
    logits = np.random.default_rng(0).standard_normal((1 << 16, 64), np.float32)
    plan = router.plan(config, dtype="float32", block_size=16)
    with router.lane([plan], max_tokens=len(logits), timeout_ms=10_000) as lane:
        leave_room(server, 4 << 20)
        lane.submit(plan, logits)
        routes = lane.wait()
        assert (routes.ids == moeroute.local().route(config, logits).ids).all()
        assert lane.stats().fallbacks == 1
    assert server.process.poll() is None


def long_gate(router):
    """Some seconds of work, on any core."""
    router.gate(np.ones((1 << 15, 4096), np.float16), np.ones((4096, 4096), np.float16))


def test_a_gate_ends_with_its_deadline(serve):
    server = serve("--metrics=0")
    metrics = server.after("metrics on ")
    router = moeroute.connect(server.unix, timeout=2)
    with pytest.raises(TimeoutError):
        long_gate(router)
    while 'moeroute_calls_total{method="Gate"} 1' not in scrape(metrics):
        time.sleep(0.05)
    assert 'moeroute_errors_total{code="CANCELLED"} 1' in scrape(metrics)


def test_a_signal_ends_a_local_gate():
    weight, states = np.ones((4096, 4096), np.float16), np.ones((1 << 14, 4096), np.float16)
    logits = np.zeros((len(states), 4096), np.float32)

    def interrupt_once_it_has_begun():
        while logits[0, 0] == 0:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        pool.submit(interrupt_once_it_has_begun)
        moeroute.local().gate(states, weight, out=logits)
    assert logits[-1, -1] == 0


def test_idle_connections_stop_neither_health_nor_metrics_nor_top(serve):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    server = serve("--metrics=0", "--health=0", limits=["--nofile=1024"])
    metrics, health = server.after("metrics on "), server.after("health on ")
    with contextlib.ExitStack() as idle:
        for _ in range(1100):
            idle.enter_context(socket.create_connection(endpoint(server.tcp)))
        assert "moeroute_healthy 1" in scrape(metrics)
        with socket.create_connection(endpoint(health), timeout=10) as probe:
            probe.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            assert probe.recv(9)[3] == 4  # HTTP/2's SETTINGS.
        top = [sys.executable, "-m", "moeroute", "top", "--once", f"--server={server.unix}"]
        assert "so far" in subprocess.check_output(top, text=True)


def test_calls_for_which_there_is_no_thread_are_refused(serve):
    server = serve(limits=[f"--as={512 << 20}", f"--stack={8 << 20}"])
    routers = [moeroute.connect(server.tcp) for _ in range(64)]
    # A short request and much work, so that calls pile up on a machine of any speed.
    slow = {"load": np.arange(1024, dtype=np.float32).reshape(4, 256), "ep_size": 32}
    slow |= {"num_physical_experts": 288, "current": np.tile(np.arange(288) % 256, (4, 1))}
    moves = moeroute.local().rebalance(**slow).moves
    refusals = []

    def call_until_one_is_refused(router):
        deadline = time.monotonic() + 20
        while not refusals and time.monotonic() < deadline:
            try:
                assert (router.rebalance(**slow).moves == moves).all()
            except ValueError as error:
                refusals.append(str(error))

    with ThreadPoolExecutor(len(routers)) as pool:
        list(pool.map(call_until_one_is_refused, routers))
    assert set(refusals) == {
        "the server must have at most 32 threads for calls, and this one has that many"
    }
    assert {eventually(partial(best, router)) for router in routers} == {1}


def test_it_drains_after_its_logs_reader_has_gone(serve, tmp_path):
    server = serve()
    server.process.stdout.close()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait() == 0
    assert not list((tmp_path / "sockets").iterdir())


def test_it_serves_on_while_its_logs_reader_stalls(serve):
    server = serve("--log_level=debug")
    fcntl.fcntl(server.process.stdout, fcntl.F_SETPIPE_SZ, 4096)
    for _ in range(200):
        assert best(moeroute.connect(server.unix, timeout=10)) == 1
    os.read(server.process.stdout.fileno(), 1 << 16)
    server.process.terminate()
    assert "while its reader was behind" in server.process.stdout.read()
    assert server.process.wait() == 0


def test_without_its_folder_it_is_unhealthy_and_leaves_its_replacement_alone(serve, tmp_path):
    first = serve("--metrics=0")
    metrics = first.after("metrics on ")
    assert "moeroute_healthy 1" in scrape(metrics)
    shutil.rmtree(tmp_path / "sockets")
    second = serve()
    assert "restart it" in first.after("has been removed or replaced")
    assert "moeroute_healthy 0" in scrape(metrics)
    first.process.terminate()
    assert first.process.wait() == 0
    assert best(moeroute.connect(second.unix)) == 1


def test_idle_connections_hold_up_neither_a_scrape_nor_a_stop(serve):
    server = serve("--metrics=0")
    metrics = server.after("metrics on ")
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.create_connection(endpoint(metrics)))
        assert "moeroute_healthy 1" in scrape(metrics)
        server.process.terminate()
        assert server.process.wait() == 0


def test_a_forked_child_keeps_no_socket_of_a_dead_embedded_server(tmp_path):
    script = """
import os, sys, moeroute
server = moeroute.serve([sys.argv[1], "127.0.0.1:0"], devices="cpu", metrics=0)
if os.fork() == 0:
    print(server.addresses[1], server.metrics_address, flush=True)
    sys.stdin.read()
os._exit(0)
"""
    unix = f"unix:{tmp_path}/s"
    with subprocess.Popen(
        [sys.executable, "-c", script, unix],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        tcp, metrics = parent.stdout.readline().split()
        parent.wait()
        with moeroute.serve([unix, tcp], devices="cpu", metrics=metrics):
            assert best(moeroute.connect(unix)) == 1
