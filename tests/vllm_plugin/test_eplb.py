"""The planner as the policy of vLLM's expert-parallel load balancer."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from vllm import distributed
from vllm.distributed.eplb import policy as policies
from vllm.distributed.eplb.eplb_state import EplbState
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


def row_for(layer):
    return np.roll([0, 1, 2, 3, 4, 5, 0, 1], layer).tolist()


@pytest.fixture
def engine(policy, monkeypatch):
    """Call it with a file, for a function that adds a model to the EPLB and asks about it."""

    def add_model(state, model, model_config):
        state.policy = EPLB_POLICIES["default"]()

    monkeypatch.setattr(EplbState, "add_model", add_model)
    state = SimpleNamespace(policy=None, parallel_config=SimpleNamespace(eplb_config=None))

    def start(file):
        policy(MOEROUTE_EPLB_PLACEMENT=file)

        def ask(layers, fields, stages=1, ranks=2, experts=6, slots=8, runner="generate"):
            for name, size in (("get_pp_group", stages), ("get_ep_group", ranks)):
                monkeypatch.setattr(
                    distributed, name, lambda size=size: SimpleNamespace(world_size=size)
                )
            model = SimpleNamespace(
                moe_layers=[
                    SimpleNamespace(layer_name=f"model.layers.{each}.mlp") for each in layers
                ],
                num_logical_experts=experts,
                num_physical_experts=slots,
            )
            text = transformers.Qwen3MoeConfig(num_experts=experts, num_experts_per_tok=2, **fields)
            EplbState.add_model(
                state, model, SimpleNamespace(hf_text_config=text, runner_type=runner)
            )
            copy = pickle.loads(pickle.dumps(state.policy))
            return plan(lambda: copy, torch.ones(len(layers), experts), slots, 1, 1, ranks).tolist()

        return ask

    return start


@pytest.mark.parametrize(
    ("rows", "layers", "fields", "stages"),
    [
        (range(4), [0, 1], {"num_hidden_layers": 4}, 2),
        (range(4), [2, 3], {"num_hidden_layers": 4}, 2),
        (range(8), [1, 3, 5, 7], {"num_hidden_layers": 8, "decoder_sparse_step": 2}, 1),
        ([1, 3, 5, 7], [5, 7], {"num_hidden_layers": 8, "decoder_sparse_step": 2}, 2),
        (range(5), [1, 2, 3], {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}, 1),
    ],
    ids=["first stage", "last stage", "interleaved", "interleaved stage", "prediction layer"],
)
@pytest.mark.parametrize("numbered", [False, True])
def test_a_saved_placement_goes_to_its_own_layers(
    engine, tmp_path, rows, layers, fields, stages, numbered
):
    file, slots = tmp_path / "placement.npz", [row_for(each) for each in rows]
    if numbered:
        np.savez(file, phys2log=slots[::-1], layer_ids=list(rows)[::-1], world_size=2)
    else:
        np.savez(file, physical_to_logical_map=slots)
    ask = engine(file)
    file.unlink()  # It has been read.
    assert ask(layers, fields, stages) == [row_for(each) for each in layers]
    (drafts,) = ask([8], fields, experts=4, slots=6, runner="draft")
    assert (len(drafts), set(drafts)) == (6, {0, 1, 2, 3})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": 4}, "it is for 2 ranks, and the engine has 4"),
        ({"slots": 10}, "it has 8 slots a layer, and the engine 10"),
        ({"experts": 7}, "its layer 0 has 6 experts up to 5, and the model 7"),
        ({"layers": [1, 2]}, "it has no layer 2, only 2 from 0 to 1"),
    ],
)
def test_a_placement_for_something_else_is_refused_at_the_start(engine, tmp_path, change, message):
    np.savez(tmp_path / "p.npz", phys2log=[row_for(0)] * 2, layer_ids=[0, 1], world_size=2)
    with pytest.raises(ValueError, match=f"MOEROUTE_EPLB_PLACEMENT must fit the engine.*{message}"):
        engine(tmp_path / "p.npz")(**{"layers": [0, 1], "fields": {}} | change)
    with pytest.raises(ValueError, match=r"MOEROUTE_EPLB_PLACEMENT must be a whole .*No such file"):
        engine(tmp_path / "none")


def test_vllm_itself_takes_our_file_as_its_initial_placement(tmp_path):
    initial = pytest.importorskip(
        "vllm.distributed.eplb.initial_placement", reason="needs a later vLLM"
    )
    np.save(tmp_path / "load.npy", [[0] * 4, [9, 9, 1, 1]])
    command = [sys.executable, "-m", "moeroute", "balance", "--load=load.npy", "--ep-size=2"]
    subprocess.run([*command, "--num-physical-experts=6", "--out=p.npz"], cwd=tmp_path, check=True)
    theirs = initial.InitialPlacement(str(tmp_path / "p.npz"))
    assert theirs.num_redundant_experts(4, 2) == 2
    assert (
        theirs.row(1, 4, 6, 2).tolist()
        == np.load(tmp_path / "p.npz")["physical_to_logical_map"][1].tolist()
    )


def test_it_stands_aside_for_a_policy_of_another_form(policy, warnings, monkeypatch):
    monkeypatch.setattr(DefaultEplbPolicy, "rebalance_experts", lambda _, weight: weight)
    assert policy(MOEROUTE_EPLB=1) is DefaultEplbPolicy
    assert ["got (weight)" in each for each in warnings()] == [True]
