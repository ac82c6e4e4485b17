"""SGLang's own expert-location update, with moeroute's planner or a file."""

import json
import types

import numpy as np
import pytest
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb import expert_location
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater

from moeroute.sglang_plugin import eplb

LAYERS, EXPERTS, SLOTS, RANKS = 3, 32, 40, 4


@pytest.fixture
def model(tmp_path, flags, monkeypatch):
    """Its first layer is dense."""
    transformers.Qwen3MoeConfig(
        num_hidden_layers=LAYERS,
        num_experts=EXPERTS,
        mlp_only_layers=[0],
        architectures=["Qwen3MoeForCausalLM"],
    ).save_pretrained(tmp_path)
    flags("moe", enable_eplb=True, ep_num_redundant_experts=SLOTS - EXPERTS)
    monkeypatch.setattr(eplb.Saved, "slots", None)
    return ModelConfig(str(tmp_path))


def install(metadata):
    expert_location.set_global_expert_location_metadata(metadata, allow_overwrite=True)
    return metadata


def skewed(seed):
    load = torch.tensor(np.random.default_rng(seed).lognormal(7, 1, (2, LAYERS, EXPERTS))).int()
    load[:, 0] = 0
    return load


def on_ranks():
    """This process is then the first of several, as far as a plan can tell."""
    groups = dict.fromkeys(
        ("tp_group", "attn_tp_group", "moe_ep_group"),
        types.SimpleNamespace(world_size=RANKS, rank_in_group=0),
    )
    sizes = dict.fromkeys(("tp_size", "attn_tp_size", "ep_size", "moe_ep_size"), RANKS)
    return runtime_context.get_parallel().override(**sizes, **groups)


def balance(metadata, load):
    shares = load.sum(0) / metadata.logical_to_all_physical_map_num_valid
    ranks = shares.gather(1, metadata.physical_to_logical_map).view(LAYERS, RANKS, -1).sum(2)[1:]
    return (ranks.mean(1) / ranks.amax(1)).mean()


def test_a_plan_is_even_and_starts_from_the_present_placement(model):
    with on_ranks():
        before = install(ExpertLocationMetadata.init_trivial(model, 0))
        first = install(ExpertLocationMetadata.init_by_eplb(model, skewed(0)))
        again = ExpertLocationMetadata.init_by_eplb(model, skewed(0) * 2)
    assert balance(before, skewed(0)) < 0.9
    assert balance(first, skewed(0)) > 0.97
    assert torch.equal(again.physical_to_logical_map, first.physical_to_logical_map)
    for layer, expert in np.ndindex(LAYERS, EXPERTS):
        slots = (first.physical_to_logical_map[layer] == expert).nonzero().flatten().tolist()
        assert first.logical_to_all_physical(layer, expert) == slots


def test_the_weights_follow_the_plan(model):
    present = install(ExpertLocationMetadata.init_trivial(model, 0))
    weights = {layer: [present.physical_to_logical_map[layer].float()[:, None]] for layer in (1, 2)}
    with on_ranks():
        planned = ExpertLocationMetadata.init_by_eplb(model, skewed(1)).physical_to_logical_map
    assert not torch.equal(planned, present.physical_to_logical_map)
    new = ExpertLocationMetadata.init_by_mapping(model, planned, 0)
    ExpertLocationUpdater().update(weights, new, [1, 2], nnodes=1, rank=0)
    for layer, (each,) in weights.items():
        assert each.flatten().tolist() == planned[layer].tolist()


def save(folder, monkeypatch, rows):
    path = folder / "placement.json"
    path.write_text(json.dumps({"physical_to_logical_map": rows}))
    monkeypatch.setenv("MOEROUTE_EPLB_PLACEMENT", str(path))


ROWS = [[(slot + layer) % EXPERTS for slot in range(SLOTS)] for layer in (5, 9)]


def test_a_file_goes_to_the_moe_layers(model, tmp_path, monkeypatch):
    save(tmp_path, monkeypatch, ROWS)
    install(ExpertLocationMetadata.init_trivial(model, 0))
    eplb.check(model)
    planned = ExpertLocationMetadata.init_by_eplb(model, skewed(0))
    assert planned.physical_to_logical_map[1:].tolist() == ROWS


def test_a_file_that_does_not_fit_is_refused(model, tmp_path, monkeypatch, flags):
    save(tmp_path, monkeypatch, [row[:EXPERTS] for row in ROWS])
    install(ExpertLocationMetadata.init_trivial(model, 0))
    with pytest.raises(ValueError, match="it has 32 slots a layer, and the engine 40"):
        eplb.check(model)
    flags("moe", enable_eplb=False)
    with pytest.raises(ValueError, match="must go with --enable-eplb"):
        eplb.check(model)
