import multiprocessing
import random
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import moeroute
from moeroute import _native

CONFIG = moeroute.RouterConfig(num_experts=64, topk=4, scoring_func="sigmoid")
HIDDEN = 512
# The two sources' rows. Each pair has a graph, and the live rows change within it.
ROWS = [(1, 1), (4, 16), (16, 3), (0, 8), (64, 128)]


@pytest.fixture
def remote(server):
    with moeroute.connect(server.unix) as router:
        yield router


def test_numpy_arrays_with_a_plan_and_without(remote):
    plan = remote.plan(CONFIG, block_size=8)
    generator = np.random.default_rng(0)
    hidden = generator.standard_normal((5, 7)).astype(ml_dtypes.bfloat16)
    logits = generator.standard_normal((5, 64), np.float32)
    with (
        remote.lane([plan], max_tokens=3, sources=2, hidden_size=7, timeout_ms=10_000) as lane,
        remote.join(lane.ticket(0)) as first,
        remote.join(lane.ticket(1)) as second,
    ):
        for layer, routed in enumerate([True, False]):
            for source, rows in ((first, slice(2)), (second, slice(2, 5))):
                given = logits[rows] if routed else None
                source.submit(given, hidden_states=hidden[rows], step=np.int64(4), layer=layer)
            lane.expect(plan if routed else None, [2, 3], step=4, layer=layer)
            routes = lane.wait()
            if routed:
                assert routes.ids.tolist() == moeroute.local().route(CONFIG, logits).ids.tolist()
            else:
                assert routes.ids is None
            lane.reply(-routes.hidden_states)
            out = np.empty_like(hidden[2:])
            assert second.receive(out=out) is out
            assert np.concatenate([first.receive(), out]).tobytes() == (-hidden).tobytes()


def test_a_step_has_a_block_size_of_its_own_and_a_lane_can_give_up(remote):
    plan = remote.plan(CONFIG, block_size=16)
    logits = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    with (
        remote.lane([plan], max_tokens=3, sources=1, source_timeout_ms=600_000) as lane,
        remote.join(lane.ticket(0)) as source,
    ):
        with pytest.raises(ValueError, match=r"block_size must be .*16.*, got 17"):
            lane.expect(plan, [3], step=0, block_size=17)
        source.submit(logits, step=0)
        lane.expect(plan, [3], step=0, block_size=4)
        wanted = moeroute.local().route(CONFIG, logits, block_size=4)
        assert lane.wait().sorted_token_ids.tolist() == wanted.sorted_token_ids.tolist()
        lane.expect(plan, [3], step=1)
        lane.give_up()
        with pytest.raises(TimeoutError, match="step 1, layer 0 lacks source 0"):
            lane.wait()


def receive(source, **options):
    """Raises for its own step, on a GPU too."""
    output = source.receive(**options)
    source.check()
    return output


def test_a_step_that_may_be_an_earlier_one_is_refused_until_the_latest_is_named(remote, device):
    hidden = torch.randn(2, 3, 8, device=device)
    options = {"hidden_size": 8, "hidden_dtype": torch.float32, "device": hidden.device}

    def reply(**options):
        lane.reply(hidden[1] * 2, **options)
        lane.check()

    with (
        remote.lane([], max_tokens=3, sources=1, **options) as lane,
        remote.join(lane.ticket(0)) as source,
    ):
        for layer in range(2):
            source.submit(hidden_states=hidden[layer], step=0, layer=layer)
            lane.expect(None, [3], step=0, layer=layer)
            lane.wait()
        with pytest.raises(RuntimeError, match="before an earlier step had its reply"):
            reply()
        reply(latest=True)
        with pytest.raises(RuntimeError, match="before an earlier step was received"):
            receive(source)
        assert torch.equal(receive(source, latest=True), hidden[1] * 2)


def test_ctrl_c_ends_the_wait_for_a_reply(remote):
    options = {"hidden_size": 2, "hidden_dtype": "float32", "reply_timeout_ms": 600_000}
    with (
        remote.lane([], max_tokens=1, sources=1, **options) as lane,
        remote.join(lane.ticket(0)) as source,
    ):
        source.submit(hidden_states=np.ones((1, 2), np.float32), step=0, layer=0)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            source.receive()


def test_a_source_outlives_its_owner(remote, device):
    hidden = torch.randn(3, 8, device=device)
    options = {"hidden_size": 8, "hidden_dtype": torch.float32, "reply_timeout_ms": 600_000}

    def open_lane():
        return remote.lane([], max_tokens=3, sources=1, device=hidden.device, **options)

    with open_lane() as lane:
        source = remote.join(lane.ticket(0))
        source.submit(hidden_states=hidden, step=0, layer=0)
    out = torch.zeros_like(hidden)
    with pytest.raises(ConnectionError, match="owner has closed it, or died"):
        receive(source, out=out)
    assert out.isnan().all()
    assert (source.stats().unanswered, source.stats().owner_gone) == (1, True)
    with open_lane() as lane, source:
        source.rejoin(lane.ticket(0))
        source.submit(hidden_states=hidden, step=1, layer=0)
        lane.expect(None, [3], step=1, layer=0)
        lane.reply(lane.wait().hidden_states * 2)
        assert torch.equal(source.receive(), hidden * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": None}, "step must be given"),
        ({"block_size": 8}, "block_size must be given to the lane's plan"),
        ({"replay_ids": np.int32([[0]])}, "replay_ids must not be given"),
        ({"step": 1.5}, "step must be an int, got 1.5"),
        (
            {"step": np.int32([1]), "layer": 0},
            r"step must be an int, or int64 \[1\] on cpu, got int32",
        ),
        ({"step": 1, "layer": -1}, "layer must be at least 0, got -1"),
        ({"hidden_states": None}, "hidden_states must be float32"),
        ({"hidden_states": np.zeros((1, 3), np.float32)}, r"must be float32 \[1, 2\]"),
    ],
)
def test_bad_submits(remote, options, message):
    lane = remote.lane([], max_tokens=1, sources=1, hidden_size=2, hidden_dtype="float32")
    with lane, remote.join(lane.ticket(0)) as source, pytest.raises(ValueError, match=message):
        source.submit(
            **{"hidden_states": np.zeros((1, 2), np.float32), "step": 0, "layer": 0, **options}
        )


def experts(hidden, routes):
    """Depends on each row's weights, ids and places in the alignment."""
    slots = torch.arange(len(routes.sorted_token_ids), device=hidden.device)
    places = slots.new_zeros(routes.ids.numel() + 1)
    places[routes.sorted_token_ids] = slots
    terms = routes.weights * routes.ids + places[:-1].view_as(routes.ids)
    return hidden * terms.repeat(1, HIDDEN // CONFIG.topk)


def take_steps(one, step, steps):
    """Calls `one(rows)` for each, or replays its graph, in the same order in every process."""

    def whole(rows):
        one(rows)
        step.add_(1)

    for rows in ROWS:
        whole(rows)
    graphs = {rows: torch.cuda.CUDAGraph() for rows in ROWS} if step.is_cuda else {}
    for rows, graph in graphs.items():
        with torch.cuda.graph(graph):
            whole(rows)
    for rows in random.Random(1).choices(ROWS, k=steps):
        graphs[rows].replay() if graphs else whole(rows)
    assert step.item() == len(ROWS) + steps


def attend(address, ticket, number, device, steps):
    """Returns how many values differed from those of one process, and how many were not zero."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    pool = torch.randn(1009, HIDDEN + CONFIG.num_experts).to(device)
    step, counts = (torch.zeros(size, dtype=torch.int64, device=device) for size in (1, 2))
    local = moeroute.local()

    def one(rows):
        drawn = pool[(step * 7 + torch.arange(sum(rows), device=device)) % len(pool)]
        hidden, logits = drawn[:, :HIDDEN], drawn[:, HIDDEN:]
        live = [(step * 5 % (2 * count + 1)).int() for count in rows]
        own = slice(sum(rows[:number]), sum(rows[: number + 1]))
        source.submit(logits[own], hidden_states=hidden[own], step=step, live_rows=live[number])
        output = source.receive()
        dead = torch.cat([torch.arange(n, device=device) >= live[i] for i, n in enumerate(rows)])
        routes = local.route(CONFIG, logits, is_padding=dead, block_size=8)
        expected = torch.where(dead[:, None], 0, experts(hidden, routes))[own]
        differs = output.view(torch.int32) != expected.view(torch.int32)
        counts.add_(torch.stack([differs.sum(), output.count_nonzero()]))

    with moeroute.connect(address) as router, router.join(ticket) as source:
        take_steps(one, step, steps)
        source.check()
        return counts.tolist()


@pytest.mark.parametrize("steps", [200, 100_000])
def test_three_processes_match_one_bit_for_bit(server, remote, device, steps):
    has_mps = any(
        finding[0] == "MPS" and finding[2] == "in use" for finding in _native.examine(None)
    )
    if steps > 200 and not (device == "cuda" and has_mps):
        pytest.skip("needs a GPU under MPS, or it would take minutes")
    step = torch.zeros(1, dtype=torch.int64, device=device)
    plan = remote.plan(CONFIG, block_size=8)

    def one(rows):
        lane.expect(plan, rows, step=step)
        routes = lane.wait()
        lane.reply(experts(routes.hidden_states, routes))

    with (
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as workers,
        remote.lane(
            [plan],
            max_tokens=128,
            sources=2,
            device=step.device,
            timeout_ms=10_000,
            hidden_size=HIDDEN,
            hidden_dtype=torch.float32,
        ) as lane,
    ):
        list(workers.map(warm_up, [device] * 2))
        results = [
            workers.submit(attend, server.unix, lane.ticket(number), number, device, steps)
            for number in range(2)
        ]
        take_steps(one, step, steps)
        for wrong, nonzero in (result.result() for result in results):
            assert wrong == 0
            assert nonzero > steps * HIDDEN
        stats = lane.stats()
        assert stats.missed_steps == [0, 0]
        assert ("takes turns" in stats.why_slow) == (device == "cuda" and not has_mps)


def warm_up(device):
    """A process takes seconds to start, which would count against the first step's time-out."""
    torch.zeros(1, device=device)
