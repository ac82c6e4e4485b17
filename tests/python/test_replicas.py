"""A client of a name that stands for several servers, which come and go."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moeroute

A_RECORD = 1


class Replicas:
    """Each has its own loopback address, and a name server of this process lists them."""

    def __init__(self, resources):
        self.listed, self.processes, self._resources = set(), {}, resources
        with (
            socket.create_server(("127.0.0.2", 0)) as one,
            socket.create_server(("127.0.0.2", 0)) as other,
        ):
            self._port, self._metrics = (each.getsockname()[1] for each in (one, other))
        self._names = resources.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self._names.bind(("127.0.0.1", 0))
        self.address = f"dns://127.0.0.1:{self._names.getsockname()[1]}/replicas.test.:{self._port}"
        threading.Thread(target=self._answer_queries, daemon=True).start()

    def _answer_queries(self):
        with contextlib.suppress(OSError):
            while True:
                query, asker = self._names.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                hosts = sorted(self.listed) if question[-3] == A_RECORD else []
                header = query[:2] + struct.pack(">5H", 0x8180, 1, len(hosts), 0, 0)
                records = [
                    struct.pack(">3HIH4B", 0xC00C, 1, 1, 0, 4, 127, 0, 0, each) for each in hosts
                ]
                self._names.sendto(b"".join([header, question, *records]), asker)

    def start(self, host):
        flags = [
            f"--listen=127.0.0.{host}:{self._port}",
            f"--metrics=127.0.0.{host}:{self._metrics}",
        ]
        process = self.processes[host] = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "moeroute",
                "serve",
                "--devices=cpu",
                "--max_connection_age=1s",
                *flags,
            ],
            stdout=subprocess.PIPE,
            text=True,
        )
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        assert any("metrics on" in line for line in process.stdout)
        self.listed.add(host)

    def calls(self, host):
        with urllib.request.urlopen(f"http://127.0.0.{host}:{self._metrics}/metrics") as page:
            lines = page.read().decode().splitlines()
        return sum(float(each.split()[1]) for each in lines if 'calls_total{method="Route"' in each)

    def await_calls(self, host):
        before, deadline = self.calls(host), time.monotonic() + 30
        while self.calls(host) < before + 20:
            assert time.monotonic() < deadline, f"replica {host} gets no calls"
            time.sleep(0.05)


@pytest.fixture
def replicas():
    """Two, with four threads of one router calling them throughout. No call may fail."""
    config, stop = moeroute.RouterConfig(num_experts=8, topk=2), threading.Event()
    logits = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
    expected = moeroute.local().route(config, logits).ids

    def call(router):
        while not stop.wait(0.001):
            np.testing.assert_array_equal(router.route(config, logits).ids, expected)

    with contextlib.ExitStack() as resources:
        made = Replicas(resources)
        made.start(2)
        made.start(3)
        with moeroute.connect(made.address, timeout=60) as router, ThreadPoolExecutor(4) as pool:
            callers = [pool.submit(call, router) for _ in range(4)]
            yield made
            stop.set()
            for each in callers:
                each.result()


def test_a_rolling_update_loses_no_call(replicas):
    for old, new in ((2, 4), (3, 5)):
        replicas.await_calls(old)
        replicas.start(new)
        replicas.await_calls(new)
        replicas.listed.remove(old)
        replicas.processes[old].terminate()
        assert replicas.processes[old].wait() == 0
    replicas.await_calls(4)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_calls_leave_a_replica_that_dies(replicas, number):
    replicas.await_calls(2)
    os.kill(replicas.processes[2].pid, number)
    for _ in range(5):
        replicas.await_calls(3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_connection_age=0 --listen=127.0.0.1:0", "must be at least 1s, got 0"),
        ("--max_connection_age=1m", "listen must be TCP with max_connection_age, got unix:"),
    ],
)
def test_a_bad_age_is_refused(flags, message):
    command = [sys.executable, "-m", "moeroute", "serve", "--devices=cpu", *flags.split()]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert ended.returncode == 1
    assert message in ended.stdout
