"""How the connector's workers meet and watch each other. It needs neither vLLM nor afd-plugin."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from deployment import free_port

from moeroute.vllm_plugin import config
from moeroute.vllm_plugin.afd import peers, rendezvous
from moeroute.vllm_plugin.afd.peers import Peers
from moeroute.vllm_plugin.afd.rendezvous import HOST, Rendezvous, Worker

FIRST, SECOND = Worker("attention", 0), Worker("attention", 1)


def meet(*comers):
    """Each is a worker, those that it expects, and its terms. Gives what each learns."""
    port, meetings = free_port(), []

    def come(comer):
        me, workers, terms = comer
        meetings.append(meeting := Rendezvous("127.0.0.1", port, me))
        try:
            return meeting.arrive(workers, terms, {"of": str(me)})
        except ValueError as error:
            return str(error)

    with ThreadPoolExecutor(len(comers)) as pool:
        return list(pool.map(come, comers))


def test_each_worker_learns_everybodys_sizes():
    workers = [HOST, FIRST, SECOND]
    sizes = {each: {"of": str(each)} for each in workers}
    assert meet(*((each, workers, {"dtype": "half"}) for each in workers)) == [sizes] * 3


def test_workers_that_expect_different_peers_both_refuse():
    rule = "ranks must be the same in every worker, got "
    assert meet(
        (HOST, [HOST, FIRST, SECOND], {"ranks": 2}), (FIRST, [HOST, FIRST], {"ranks": 1})
    ) == [
        rule + "2 in FFN worker 0 and 1 in attention worker 0",
        rule + "1 in attention worker 0 and 2 in FFN worker 0",
    ]


def test_a_rank_that_comes_twice_is_refused():
    for reason in meet(*((each, [HOST, FIRST, SECOND], {}) for each in (HOST, FIRST, FIRST))):
        assert "a rank of its own, got attention worker 0 twice" in reason


@pytest.fixture
def linked():
    """An FFN worker, two attention workers, and the event of the former's failure."""
    failed = threading.Event()
    ffn, first, second = Peers(HOST, failed.set), Peers(FIRST), Peers(SECOND)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for each in (second, first):
            each.call(HOST, *listener.getsockname())
        ffn.answer(listener, [FIRST, SECOND])
    for each in (ffn, first, second):
        each.watch()
    yield ffn, first, second, failed
    for each in (ffn, first, second):
        each.close()


def test_steps_arrive_in_order(linked):
    ffn, first, _, failed = linked
    steps = [[1, "a\nb"], [2, "c"]]
    for each in steps:
        first.announce(HOST, each)
    assert [ffn.next_step(), ffn.next_step()] == steps
    assert not failed.is_set()


def test_all_learn_who_has_gone(linked):
    ffn, first, second, failed = linked
    second.close()
    assert failed.wait(30)
    assert [ffn.failure(30), first.failure(30)] == ["attention worker 1 has gone"] * 2
    assert (ffn.next_step(), second.failure()) == (None, "")


def test_a_stray_connection_does_not_end_the_start():
    ffn, first = Peers(HOST), Peers(FIRST)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as strays:
        for greeting in (b"", b"GET / HTTP/1.1\r\n", b"7\n", b'["attention", 9]\n', b"[[], []]\n"):
            strays.enter_context(socket.create_connection(listener.getsockname())).sendall(greeting)
        first.call(HOST, *listener.getsockname())
        ffn.answer(listener, [FIRST])
        ffn.watch()
    first.announce(HOST, [1])
    assert (ffn.next_step(), ffn.failure()) == ([1], "")
    first.close()


BUSY = """
import ctypes, sys
from moeroute.vllm_plugin.afd.peers import Peers
from moeroute.vllm_plugin.afd.rendezvous import HOST, Worker

peers = Peers(Worker("attention", 0))
peers.call(HOST, "127.0.0.1", int(sys.argv[1]))
ctypes.PyDLL(None).sleep(6)  # It keeps the GIL, as a compiler may.
peers.announce(HOST, "compiled")
input()
"""


def test_a_frozen_worker_is_told_from_a_busy_one(monkeypatch):
    monkeypatch.setattr(peers, "_SECONDS_UNTIL_FROZEN", 4.0)
    ffn = Peers(HOST)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", BUSY, str(listener.getsockname()[1])]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
            try:
                ffn.answer(listener, [FIRST])
                ffn.watch()
                assert ffn.next_step() == "compiled"
                worker.send_signal(signal.SIGSTOP)
                assert ffn.failure(60) == "attention worker 0 is frozen: it has been silent for 4 s"
            finally:
                worker.kill()


def test_a_worker_says_whom_it_waits_for(monkeypatch, caplog):
    monkeypatch.setattr(rendezvous, "_SECONDS_BETWEEN_REMINDERS", 0.05)
    monkeypatch.setattr(config.LOG, "handlers", [caplog.handler])
    port = free_port()
    with ThreadPoolExecutor(1) as pool:
        host = Rendezvous("127.0.0.1", port, HOST)
        waiting = pool.submit(host.arrive, [HOST, FIRST], {}, {})
        late = Rendezvous("127.0.0.1", port, FIRST)
        while "for attention worker 0, which must have MOEROUTE_AFD=1" not in caplog.text:
            time.sleep(0.01)
        assert late.arrive([HOST, FIRST], {}, {}) == waiting.result()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MOEROUTE_AFD": "yes"}, "MOEROUTE_AFD must be 0 or 1, got 'yes'"),
        ({"MOEROUTE_VLLM": "lane"}, "MOEROUTE_VLLM must be local or unset .*, got 'lane'"),
        ({"MOEROUTE_AFD_SERVER": "a:1"}, "MOEROUTE_AFD_SERVER must be unix:PATH, got 'a:1'"),
        ({"MOEROUTE_AFD_METRICS": "65536"}, "must be HOST:PORT or PORT, got '65536'"),
        ({"MOEROUTE_AFD_METRICS": "1", "MOEROUTE_AFD_SERVER": "unix:s"}, "got '1' and 'unix:s'"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, settings, message):
    for name, value in ({"MOEROUTE_AFD": "1"} | settings).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        config.read()


def test_each_ffn_worker_has_a_metrics_port_of_its_own(monkeypatch):
    monkeypatch.setenv("MOEROUTE_AFD_METRICS", " [::1]:9464 ")
    assert [config.afd_metrics(rank) for rank in (0, 3)] == ["[::1]:9464", "[::1]:9467"]
