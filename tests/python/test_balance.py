"""How good the planner's placements are, and `moeroute balance`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import moeroute

BENCH = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "planners.py"))
SIZES = {"num_physical_experts": 288, "ep_size": 32}
LOAD = [[2, 2, 8], [5, 0, 5]]


def rebalance(load, current=None, **options):
    slots = None if current is None else current.physical_to_logical_map
    return moeroute.local().rebalance(load, current=slots, **SIZES | options)


@pytest.mark.parametrize("seed", range(3))
def test_it_follows_a_drift_and_not_the_noise(seed):
    first, same, drifted = BENCH["windows"](seed)
    start = rebalance(first)
    assert start.balance.mean() >= 0.995
    for load, least, most in ((same, 0.975, 0.01), (drifted, 0.98, 0.1)):
        new = rebalance(load, start)
        balance, moved = BENCH["judge"](load, start[0], new[0], 32)
        assert balance >= least
        assert moved <= most
        assert (new.balance.mean(), new.moves.mean() / 288) == pytest.approx((balance, moved))
        assert rebalance(load, new).moves.sum() == 0


def test_a_limit_on_moves_is_spent_where_it_gains_most():
    first, _, drifted = BENCH["windows"](0)
    start = rebalance(first)
    limits = (0, 1, 58, 500)
    placements = [rebalance(drifted, start, max_moves=most) for most in limits]
    assert [each.moves.sum() for each in placements] == pytest.approx(limits, abs=1)
    assert all(each.moves.sum() <= most for each, most in zip(placements, limits, strict=True))
    balances = [each.balance.mean() for each in placements]
    assert balances == sorted(set(balances))
    assert balances[-1] > 0.94


def test_an_idle_layer_stays_and_a_hot_expert_goes_to_every_rank():
    load = BENCH["windows"](0, layers=2)[0]
    start = rebalance(load)
    load[0], load[1, 7] = 0, 100 * load[1].sum()
    for new in (rebalance(load), rebalance(load, start)):
        assert new.logical_replica_count[1, 7] == 32
        assert new.balance.tolist() == pytest.approx([1, 1], abs=0.02)
    assert new.moves[0] == 0


@pytest.mark.parametrize(("ranks", "most_moved"), [(29, 0.2), (40, 0.25)])
def test_ranks_can_come_and_go(ranks, most_moved):
    load = BENCH["windows"](0)[0]
    new = rebalance(load, rebalance(load), num_physical_experts=9 * ranks, ep_size=ranks)
    assert new.balance.mean() >= 0.98
    assert new.moves.mean() <= most_moved * 9 * ranks


def test_groups_change_nodes_only_for_a_real_gain():
    first, same, _ = BENCH["windows"](0)
    nodes = {"num_nodes": 4, "num_expert_group": 8}
    start = rebalance(first, **nodes)
    assert rebalance(same, start, **nodes).moves.mean() < 0.01 * 288
    # The first node's two groups get twice their load.
    np.put_along_axis(
        same, start[0][:, :72], 2 * np.take_along_axis(same, start[0][:, :72], 1), axis=1
    )
    assert rebalance(same, start, max_moves=0, **nodes).balance.mean() < 0.65
    assert (
        rebalance(same, start, **nodes).balance.mean()
        > rebalance(same, **nodes).balance.mean() - 0.03
    )


def test_a_placement_feeds_a_plan(router, device):
    config = moeroute.RouterConfig(num_experts=3, topk=1)
    with torch.device(device):
        load, logits = torch.tensor(LOAD), torch.eye(3).repeat(20, 1)
    placement = router.rebalance(load, num_physical_experts=4, ep_size=2)
    assert placement.logical_to_physical_map.shape == (2, 3, 2)
    layers = [
        {name: getattr(placement, name)[layer] for name in placement._fields[1:3]}
        for layer in range(2)
    ]
    plan = router.plan(config, num_physical_experts=4, **layers[0])
    for slots, layer in zip(placement.physical_to_logical_map, layers, strict=True):
        plan.update(**layer)
        ids = plan.route(logits).ids[:, 0]
        assert (slots[ids].tolist(), len(ids.unique())) == ([0, 1, 2] * 20, 4)


@pytest.mark.parametrize(
    "load",
    [
        LOAD,
        *(np.array(LOAD, dtype) for dtype in ("f8", "u8", ">i2", "u1", ml_dtypes.bfloat16)),
        np.asfortranarray(LOAD),
        torch.tensor(LOAD, dtype=torch.float64),
    ],
)
def test_a_load_of_any_real_dtype(load):
    placement = rebalance(load, num_physical_experts=4, ep_size=2)
    assert placement.logical_replica_count.tolist() == [[1, 1, 2], [1, 1, 2]]


@pytest.mark.parametrize(
    ("load", "options", "message"),
    [
        ([[1, 2], [3]], {}, r"load must be an array of numbers, got \[\[1, 2\], \[3\]\]"),
        ([["1"]], {}, "load must be an array of numbers"),
        ([1, 2], {}, r"load must be a matrix \[layers, experts\], got int64 \[2\]"),
        ([[1, np.nan]], {}, r"load\[0\]\[1\] must be finite and not negative, got nan"),
        ([[1, 2]], {"max_moves": -1}, "max_moves must be at least 0, or None, got -1"),
    ],
)
def test_bad_input_is_named(load, options, message):
    with pytest.raises(ValueError, match=message):
        rebalance(load, **options)


@pytest.fixture
def balance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("load.npy", LOAD)

    def run(*arguments):
        command = [sys.executable, "-m", "moeroute", "balance", "--load=load.npy", "--ep-size=2"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_shows_the_change_and_writes_both_forms(balance, encoding):
    text = json.dumps({"physical_to_logical_map": [[0, 2, 1, 0], [0, 1, 2, 1]]}, indent=2)
    Path("now.txt").write_text(text, encoding, newline="\r\n")
    assert balance("--current=now.txt", "--out=new.json").stdout.splitlines() == [
        "layer  before  after   moves",
        "    0   0.667  1.000       1",
        "    1   1.000  1.000       0",
        "  all   0.833  1.000       1",
        "12.5% of the slots get an expert from another rank",
    ]
    slots = [[0, 2, 1, 2], [0, 1, 2, 1]]
    assert json.loads(Path("new.json").read_text()) == {"physical_to_logical_map": slots}
    assert balance("--current=new.json", "--out=new.safetensors").returncode == 0
    saved = safetensors.numpy.load_file("new.safetensors")
    assert {name: each.tolist() for name, each in saved.items()} == {
        "physical_to_logical_map": slots,
        "logical_to_physical_map": [[[0, -1], [2, -1], [1, 3]], [[0, -1], [1, 3], [2, -1]]],
        "logical_replica_count": [[1, 1, 2], [1, 2, 1]],
    }
    assert "\n0.0% of the slots" in balance("--current=new.safetensors").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("[[1, 2, 3]", "Expecting ',' delimiter"),
        ("[[1, 2, null]]", "it holds something other than numbers"),
        ("[[[1, 2]]]", "--load must have a row for each layer, got shape [1, 1, 2]"),
        ("[[1, -2]]", "load[0][1] must be finite and not negative, got -2"),
        ("[[1, 2, 3]]", "ep_size must be a positive divisor of num_physical_experts (3), got 2"),
    ],
)
def test_the_command_names_a_bad_load_and_writes_nothing(balance, text, message):
    Path("bad.json").write_text(text)
    result = balance("--load=bad.json", "--out=new.json")
    assert (result.returncode, Path("new.json").exists()) == (1, False)
    assert result.stderr.startswith("moeroute: ")
    assert message in result.stderr
