"""How good the planner's placements are."""

import functools
import os
import runpy
import signal
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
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


def skewed(seed, layers=12):
    """As real loads are: a few experts that most tokens take, and a long tail."""
    random = np.random.default_rng(seed)
    return np.minimum(random.lognormal(0, 1.8, (layers, 256)), 100) * 1e4


@pytest.mark.parametrize(("slots", "ranks"), [(272, 16), (288, 32), (288, 72), (288, 144)])
def test_from_the_engines_first_placement_no_layer_stalls(slots, ranks):
    load, sizes = skewed(0), {"num_physical_experts": slots, "ep_size": ranks}
    first = np.tile(np.arange(slots) % 256, (len(load), 1))
    afresh = moeroute.local().rebalance(load, **sizes)
    new = moeroute.local().rebalance(load, current=first, **sizes)
    assert (new.balance >= np.minimum(0.97, afresh.balance - 0.01) - 1e-6).all()
    assert new.moves.mean() < (0.4 if ranks <= 32 else 0.75) * slots


@pytest.mark.parametrize("nodes", [{}, {"num_nodes": 4, "num_expert_group": 8}])
@pytest.mark.parametrize("seed", range(3))
def test_more_moves_never_give_less_balance(seed, nodes):
    start, load = rebalance(skewed(seed), **nodes), skewed(seed + 10)
    kept, *others = (
        rebalance(load, start, max_moves=most, **nodes) for most in (0, 5, 60, 500, None)
    )
    assert kept.physical_to_logical_map.tolist() == start.physical_to_logical_map.tolist()
    assert all((each.balance >= kept.balance).all() for each in others)
    means = [each.balance.mean() for each in (kept, *others)]
    assert means == sorted(means)
    assert means[-1] > means[0]


def test_a_plan_ends_at_ctrl_c():
    load = np.random.default_rng(0).lognormal(0, 2, (16, 2048))
    first = np.tile(np.arange(4096) % 2048, (len(load), 1))
    plans = []

    def plan_until_interrupted():
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        # `map` runs no bytecode between them, so only the planner itself can see the signal.
        plan = functools.partial(moeroute.local()._native.run, "Rebalance")
        given = {
            "load": load.astype(np.float32),
            "current": first,
            "num_physical_experts": 4096,
            "ep_size": 1024,
        }
        plans.extend(map(plan, [given] * 50))

    with pytest.raises(KeyboardInterrupt):
        plan_until_interrupted()
    assert len(plans) < 50
