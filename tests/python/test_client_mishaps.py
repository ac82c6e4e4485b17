"""A client whose server is frozen, or whose process forks or exits.

Time limits here tell a wait that ends from one that adds up or never ends, and are far from both.
"""

import concurrent.futures
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import moeroute

ROW = np.float32([[0, 2, 1]])
CONFIG = moeroute.RouterConfig(num_experts=3, topk=1)
PRELUDE = f"""
import os, signal, sys, threading, time
import numpy as np
import moeroute
ROW = np.float32({ROW.tolist()})
CONFIG = moeroute.RouterConfig(num_experts=3, topk=1)
"""


@pytest.fixture
def own_server(start_server, tmp_path):
    server = start_server(f"--listen=unix:{tmp_path}/s", "--devices=cpu")
    server.unix = server.after("listening on ")

    def freeze():
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)

    server.freeze = freeze
    server.thaw = lambda: server.process.send_signal(signal.SIGCONT)
    yield server
    server.thaw()


def run(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=25, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_threads_time_out_side_by_side(own_server):
    router = moeroute.connect(own_server.unix, timeout=1)
    plan = router.plan(CONFIG)
    own_server.freeze()
    started = time.monotonic()
    for call in (lambda: router.route(CONFIG, ROW), lambda: plan.route(ROW)):
        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            calls = [pool.submit(call) for _ in range(12)]
        assert {type(each.exception()) for each in calls} <= {TimeoutError, ConnectionError}
    assert time.monotonic() - started < 8
    own_server.thaw()
    assert plan.route(ROW).ids.item() == 1


def test_an_update_times_out_once_and_holds(own_server):
    router = moeroute.connect(own_server.unix, timeout=1)
    plan = router.plan(CONFIG, np.zeros(3, np.float32))
    lanes = [router.lane([plan], max_tokens=1) for _ in range(12)]
    own_server.freeze()
    started = time.monotonic()
    with pytest.raises(TimeoutError, match="the plan is updated"):
        plan.update(bias=np.float32([9, 0, 0]))
    assert time.monotonic() - started < 6
    own_server.thaw()
    assert {lane.route(plan, ROW).ids.item() for lane in lanes} == {0}
    assert plan.route(ROW).ids.item() == 0


def test_waits_can_be_interrupted_and_clean_up_has_none(own_server):
    script = """
router = moeroute.connect(sys.argv[1], timeout=None)
other = moeroute.connect(sys.argv[1], timeout=None)
plans = [each.plan(CONFIG, np.zeros(3, np.float32)) for each in (router, other, other)]
lanes = [other.lane([plans[2]], max_tokens=1) for _ in range(2)]
os.kill(int(sys.argv[2]), signal.SIGSTOP)
time.sleep(0.1)
del plans[1]
signal.signal(signal.SIGALRM, signal.default_int_handler)
for call in (
    lambda: router.route(CONFIG, ROW),
    lambda: router.plan(CONFIG),
    lambda: plans[1].update(bias=np.ones(3, np.float32)),
    lambda: other.lane([plans[1]], max_tokens=1),
    lambda: moeroute.connect(sys.argv[1], timeout=None),
):
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted")
lanes[0].close()
"""
    assert run(script, own_server.unix, own_server.process.pid).split() == ["interrupted"] * 5


def test_a_worker_forked_after_serve_is_told_why_it_cannot_connect(tmp_path):
    script = """
import warnings
warnings.simplefilter("ignore")
server = moeroute.serve(sys.argv[1], devices="cpu")
if os.fork() == 0:
    for call in (moeroute.connect, moeroute.serve):
        try:
            call(sys.argv[1])
        except RuntimeError as error:
            print(error)
    sys.exit()
os.wait()
print(moeroute.connect(sys.argv[1]).route(CONFIG, ROW).ids.item())
"""
    *errors, best = run(script, f"unix:{tmp_path}/s").splitlines()
    assert (["was forked" in each for each in errors], best) == ([True, True], "1")


@pytest.mark.parametrize("attempt", range(3))
def test_daemon_threads_may_be_in_calls_at_exit(own_server, attempt):
    script = """
sys.setswitchinterval(1e-5)
router = moeroute.connect(sys.argv[1])
plan = router.plan(CONFIG)
lane = router.lane([plan], max_tokens=1)
def repeat(call):
    while True:
        call()
for call in (
    lambda: moeroute.local().route(CONFIG, ROW),
    lambda: moeroute.local().topk_softmax(ROW, topk=1),
    lambda: router.route(CONFIG, ROW),
    lambda: router.plan(CONFIG),
    lambda: lane.route(plan, ROW),
    lambda: moeroute.connect(sys.argv[1]),
):
    threading.Thread(target=repeat, args=[call], daemon=True).start()
time.sleep(0.3)
print("done")
"""
    assert run(script, own_server.unix) == "done\n"


def test_a_closed_router_opens_no_lane(server):
    with moeroute.connect(server.unix) as router:
        plan = router.plan(CONFIG)
        lane = router.lane([plan], max_tokens=1, sources=1)
    for call in (lambda: router.lane([plan], max_tokens=1), lambda: router.join(lane.ticket(0))):
        with pytest.raises(RuntimeError, match="the router has been closed"):
            call()


@pytest.mark.parametrize("timeout", ["1", 0, -1, float("nan")])
def test_a_bad_time_out_is_named(server, timeout):
    with pytest.raises(ValueError, match=f"timeout must be positive.* got {timeout!r}"):
        moeroute.connect(server.unix, timeout=timeout)
