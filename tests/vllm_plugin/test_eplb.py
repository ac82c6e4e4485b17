"""The planner as the policy of vLLM's expert-parallel load balancer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from vllm.distributed.eplb import policy as policies
from vllm.distributed.eplb.policy import EPLB_POLICIES, DefaultEplbPolicy

import moeroute
from moeroute import vllm_plugin

HERE = Path(__file__).parent


def plan(planner, *arguments):
    if hasattr(policies, "EplbStats"):
        arguments = [policies.EplbStats(*arguments)]
    return planner().rebalance_experts(*arguments)


@pytest.fixture
def policy(monkeypatch):
    """Call it with the settings."""
    monkeypatch.setitem(EPLB_POLICIES, "default", DefaultEplbPolicy)
    monkeypatch.setenv("MOEROUTE_VLLM", "")

    def registered(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        vllm_plugin.register()
        return EPLB_POLICIES["default"]

    return registered


def test_vllms_own_shuffle_moves_the_weights_as_planned(tmp_path):
    skewed = np.tile(np.arange(1, 13) ** 2 * 600, (3, 1))
    np.save(tmp_path / "loads.npy", [skewed, skewed, skewed[:, ::-1]])
    folders = (HERE / "without_gpu", HERE, os.environ.get("PYTHONPATH"))
    settings = {
        "PYTHONPATH": os.pathsep.join(str(each) for each in folders if each),
        "CUDA_VISIBLE_DEVICES": "",
        "MOEROUTE_VLLM": "",
        "MOEROUTE_EPLB": "1",
    }
    command = [sys.executable, HERE / "eplb_rank.py"]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path], env=os.environ | settings) for rank in "01"
    ]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()

    seen = [np.load(tmp_path / f"{rank}.npz") for rank in "01"]
    weights = np.concatenate([each["weights"] for each in seen], -1)
    assert weights.tolist() == seen[0]["slots"].tolist() == seen[1]["slots"].tolist()
    current, moves = np.tile(np.arange(16) % 12, (3, 1)), []
    for load, slots in zip(np.load(tmp_path / "loads.npy"), seen[0]["slots"], strict=True):
        planned = moeroute.local().rebalance(
            load, num_physical_experts=16, ep_size=2, current=current
        )
        assert slots.tolist() == planned.physical_to_logical_map.tolist()
        assert planned.balance.min() >= 0.97
        current = slots
        moves.append(planned.moves.sum() > 0)
    assert moves == [True, False, True]


@pytest.mark.parametrize(("groups", "nodes"), [(1, 1), (8, 4), (1, 4)])
def test_afresh_it_is_as_even_as_vllms_own(policy, groups, nodes):
    load = np.random.default_rng(0).lognormal(8, 0.7, (8, 256)).astype(np.int32)

    def balance(planner):
        slots = plan(planner, torch.from_numpy(load), 288, groups, nodes, 32)
        assert slots.dtype == torch.int64
        kept = {"num_physical_experts": 288, "ep_size": 32, "current": slots, "max_moves": 0}
        return moeroute.local().rebalance(load, **kept).balance.mean()

    assert policy() is DefaultEplbPolicy
    assert balance(policy(MOEROUTE_EPLB=1)) > balance(DefaultEplbPolicy)


def test_a_saved_placement_is_used_as_it_is(policy, tmp_path):
    file = tmp_path / "placement.json"
    file.write_text(json.dumps({"physical_to_logical_map": [[0, 1, 2, 0], [2, 1, 0, 2]]}))
    saved = policy(MOEROUTE_EPLB_PLACEMENT=file)
    assert plan(saved, torch.ones(1, 3), 4, 1, 1, 2).tolist() == [[2, 1, 0, 2]]
    with pytest.raises(ValueError, match=r"must have 2 layers of 6 slots, got \[2, 4\]"):
        plan(saved, torch.ones(2, 3), 6, 1, 1, 2)
    with pytest.raises(ValueError, match=r"must have all 4 experts .* differs by 3"):
        plan(saved, torch.ones(2, 4), 4, 1, 1, 2)
    with pytest.raises(ValueError, match=r"MOEROUTE_EPLB_PLACEMENT must be a whole .*No such file"):
        policy(MOEROUTE_EPLB_PLACEMENT=tmp_path / "none")


def test_it_stands_aside_for_a_policy_of_another_form(policy, warnings, monkeypatch):
    monkeypatch.setattr(DefaultEplbPolicy, "rebalance_experts", lambda _, weight: weight)
    assert policy(MOEROUTE_EPLB=1) is DefaultEplbPolicy
    assert ["got (weight)" in each for each in warnings()] == [True]
