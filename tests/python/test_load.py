"""A server's recent load, by logical expert and by rank."""

import contextlib
import json

import numpy as np
import pytest
import torch
from command_line import command

import moeroute
from moeroute import _native

CONFIG = moeroute.RouterConfig(num_experts=4, topk=2)
LOGITS = np.float32([[3, 2, 0, 0], [3, 0, 2, 0], [3, 2, 0, 0]])  # A load of 3, 2, 1 and 0.
SIZES = {"num_physical_experts": 6, "ep_size": 2}
# Tokens 0 and 2 take the first of two replicas.
PLACEMENT = {
    "logical_to_physical_map": np.int64([[5, 0], [1, -1], [3, -1], [2, -1]]),
    "logical_replica_count": np.int64([2, 1, 1, 1]),
}


@pytest.fixture
def served(tmp_path):
    with (
        moeroute.serve(f"unix:{tmp_path}/s") as server,
        moeroute.connect(server.addresses[0]) as router,
    ):
        yield router, server.addresses[0]


def layers(address):
    return json.loads(_native.activity(address, ["", "", ""]))["layers"]


@pytest.mark.parametrize("way", ["call", "plan", "lane"])
def test_it_follows_the_experts_from_one_placement_to_the_next(served, device, way):
    router, address = served
    logits = torch.tensor(LOGITS, device=device)
    placement = {name: torch.tensor(each, device=device) for name, each in PLACEMENT.items()}
    plan = router.plan(CONFIG, layer=None if way == "lane" else 0, **SIZES)
    with router.lane([plan], max_tokens=3, device=logits.device, timeout_ms=10_000) as lane:
        idle = {"is_padding": torch.ones(3, dtype=torch.bool, device=device)}

        def step(**placed):
            if way == "lane":
                lane.route(plan, logits)
                lane.route(plan, logits, **idle)  # At its end the first has been counted.
                if device == "cuda":
                    torch.cuda.synchronize()
            elif way == "call" and placed:
                router.route(CONFIG, logits, layer=0, **SIZES, **placed)
            else:
                plan.route(logits)

        step()
        assert layers(address)[0]["recent_rank_load"] == [6, 0]
        if way != "call":
            plan.update(**placement)
        step(**placement)
        (layer,) = layers(address)
        assert 0 < layer.pop("recent_seconds") <= 120
        assert layer == {
            "model": "",
            "layer": 0,
            "topk": 2,
            "load": [6, 4, 2, 0],
            "recent_load": [6, 4, 2, 0],
            "recent_rank_load": [3, 3],
            "physical_to_logical_map": [0, 1, 3, 2, -1, 0],
        }


def test_steps_that_a_client_routes_itself_can_be_counted(served, device):
    router, address = served
    plans = [router.plan(CONFIG), router.plan(CONFIG, **SIZES, **PLACEMENT)]
    for tokens in (1, 2000):  # The second lane takes over the first one's layers.
        ids = torch.tensor([[5, 1], [0, -1], [6, 3]], device=device).repeat(tokens, 1)
        with router.lane(plans, max_tokens=1, device=ids.device) as lane:
            lane.count(plans[1], ids)
            lane.count(plans[1], ids[:1].int())
            with pytest.raises(ValueError, match=r"ids\.dtype must be one of"):
                lane.count(plans[0], ids.float())
    assert [each["recent_load"] for each in layers(address)] == [[0] * 4, [4004, 2003, 2001, 0]]


def test_ranks_may_hold_unequal_runs(served):
    router, address = served
    router.route(CONFIG, LOGITS, ep_size=3)
    assert layers(address)[0]["recent_rank_load"] == [5, 1, 0]


def test_each_ranks_shared_expert_is_left_out(served):
    router, address = served
    router.route(CONFIG, LOGITS, ep_size=2, ep_rank=1, num_shared_experts=1, shared_per_rank=True)
    (layer,) = layers(address)
    assert (layer["recent_load"], layer["recent_rank_load"]) == ([3, 2, 1, 0], [5, 1])


def test_doctor_adds_none_and_top_keeps_a_finished_clients_totals(served):
    router, address = served
    router.route(CONFIG, LOGITS, layer=1, **SIZES, **PLACEMENT)
    router.close()
    screen = command("top", "--once", "--server", address).stdout
    assert "so far: 1 calls" in screen
    assert "    1     2.00x *=:  | ranks  1.00x --" in screen
    before = [each["load"] for each in layers(address)]
    assert command("doctor", "--server", address).returncode == 0
    assert [each["load"] for each in layers(address)] == before


def test_the_totals_outlast_many_clients(served):
    _, address = served
    for _ in range(260):
        with moeroute.connect(address) as router:
            router.route(CONFIG, LOGITS)
    assert "so far: 260 calls" in command("top", "--once", "--server", address).stdout


def test_balance_takes_the_load_the_ranks_and_the_placement_from_a_server(served):
    router, address = served
    balance = ("balance", "--server", address)
    assert "must have counted some load" in command(*balance).stderr
    router.route(CONFIG, np.float32([[3, 2, 0, 0]]), layer=1, ep_size=2)
    assert command(*balance).stdout.splitlines()[1:3] == [
        "    1   0.500  1.000       2",
        "  all   0.500  1.000       2",
    ]
    assert "The load is 1 tokens within" in command(*balance, "--num-physical-experts=6").stdout
    assert "--server must not be given with --load" in command(*balance, "--load=x").stderr


@pytest.mark.parametrize("way", ["call", "lane"])
def test_each_clients_ids_are_read_by_its_own_placement(served, way, tmp_path):
    router, address = served
    plans = [router.plan(CONFIG, layer=0, **SIZES, **placed) for placed in ({}, PLACEMENT)]
    with router.lane(plans, max_tokens=3, timeout_ms=10_000) as lane:
        for plan in plans * 2:
            plan.route(LOGITS) if way == "call" else lane.route(plan, LOGITS)
        lane.route(plans[0], LOGITS[:0])  # At its end the others have been counted.
    assert command("top", "--server", address, "--export", tmp_path / "load.npy").returncode == 0
    assert np.load(tmp_path / "load.npy").tolist() == [[12, 8, 4, 0]]


def test_models_are_kept_apart(served, tmp_path):
    router, address = served
    router.route(CONFIG, LOGITS, layer=0)
    router.route(moeroute.RouterConfig(num_experts=4, topk=1), LOGITS, layer=0)
    with moeroute.connect(address, model="a\x1b[2J") as named:
        plan = named.plan(CONFIG, layer=0)
        plan.route(LOGITS[:1])
        with named.lane([plan], max_tokens=1) as lane:
            lane.count(plan, np.int32([[2, 3]]))
    assert {each["model"]: each["load"] for each in layers(address)} == {
        "top-1": [3, 0, 0, 0],
        "top-2": [3, 2, 1, 0],
        "a\x1b[2J": [1, 1, 1, 1],
    }
    screen = command("top", "--once", "--server", address).stdout
    assert "a\\x1b[2J: 2 recent tokens" in screen
    assert "layer imbalance 0\n" in screen
    assert "legend: " in screen
    export = "top", "--server", address, "--export", tmp_path / "load.npy"
    assert "--model must choose among the server's models" in command(*export).stderr
    assert command(*export, "--model=top-2").returncode == 0
    said = command("balance", "--load", tmp_path / "load.npy", "--ep-size=2").stdout
    assert "The load is 3 tokens of 'top-2'" in said


@pytest.mark.parametrize("on_missing", ["raise", "skip"])
def test_a_step_that_lacks_a_source_counts_the_others(served, device, on_missing):
    router, address = served
    plan, logits = router.plan(CONFIG), torch.tensor(LOGITS, device=device)
    options = {
        "sources": 2,
        "source_timeout_ms": 20,
        "on_missing": on_missing,
        "device": logits.device,
    }
    with (
        router.lane([plan], max_tokens=3, **options) as lane,
        router.join(lane.ticket(1)) as source,
    ):
        source.submit(logits, step=0)
        lane.expect(plan, [3, 3], step=0)
        with contextlib.suppress(TimeoutError):
            lane.wait()
            lane.check()
        assert lane.stats().missing_sources == [0]
    assert layers(address)[0]["load"] == [3, 2, 1, 0]
