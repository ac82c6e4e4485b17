"""The plugin, loaded by real vLLM through its entry point."""

import os
import subprocess
import sys

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import routing_simulator_router as simulator
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.linear import ReplicatedLinear

import moeroute
from moeroute import ops, vllm_plugin
from moeroute._engine import shadow_mode

GPU = torch.cuda.is_available()
GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 3}
DEEPSEEK_V3 = {**GROUPS, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "bias": True}
KINDS = {
    "DeepSeek-V3": DEEPSEEK_V3,
    "scaled at the output": {**DEEPSEEK_V3, "apply_routed_scale_to_output": True},
    "DeepSeek-V2": {**GROUPS, "renormalize": False, "routed_scaling_factor": 16.0},
    "Qwen3": {},
    "MiniMax-M2": {"scoring_func": "sigmoid", "bias": True},
}


def build(model, options, stock=False):
    """As in a model, the bias is filled only after the layer is built."""
    options = dict(options)
    bias = torch.nn.Parameter(torch.full((64,), torch.nan)) if options.pop("bias", False) else None
    layer = (model.stock_layer if stock else model.layer)(e_score_correction_bias=bias, **options)
    if bias is not None:
        bias.data.copy_(torch.arange(64).cos() / 4)
    return layer


def expect_vllms_answer(model, layer, options, logits):
    if not GPU and "use_grouped_topk" not in options:
        # vLLM's flat top-k is CUDA only, but one group of all experts is the same.
        options = {**options, "use_grouped_topk": True, "num_expert_group": 2, "topk_group": 2}
    stock = build(model, options, stock=True)
    if options.get("bias"):
        stock.router.e_score_correction_bias.data.copy_(layer.router.e_score_correction_bias)
    (output, ids), (expected, expected_ids) = model.run(layer, logits), model.run(stock, logits)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.02 * float(expected.abs().max()))


@pytest.mark.parametrize("kind", KINDS)
def test_moeroute_is_called_and_chooses_vllms_experts(model, kind, monkeypatch):
    calls, route = [], ops._inference_route
    monkeypatch.setattr(
        ops, "_inference_route", lambda *given, **named: calls.append(1) or route(*given, **named)
    )
    local = model("local")
    layer = build(local, KINDS[kind])
    expect_vllms_answer(local, layer, KINDS[kind], torch.randn(37, 64))
    assert calls == [1]
    entry = vllm_plugin.report()[layer.layer_name]
    assert "topk" in entry["taken"]
    assert "not_served" not in entry


def test_a_hash_layer(model):
    local, table, tokens = (
        model("local"),
        torch.rand(10, 64).argsort()[:, :4].int(),
        torch.tensor([7, 0, 9]),
    )
    layer = local.layer(scoring_func="sqrtsoftplus", hash_indices_table=table)
    assert torch.equal(
        local.run(layer, torch.randn(3, 64), input_ids=tokens)[1], table[tokens].sort().values
    )


@pytest.mark.usefixtures("lane_server")
def test_layers_share_a_lane_and_follow_a_reload(model):
    lanes = model("lane")
    first, second = build(lanes, DEEPSEEK_V3), build(lanes, DEEPSEEK_V3)
    for rows in (5, 200, 9):
        second.router.e_score_correction_bias.data.normal_()
        for layer in (first, second):
            expect_vllms_answer(lanes, layer, DEEPSEEK_V3, torch.randn(rows, 64))
    second.router.e_score_correction_bias.data.normal_()
    vllm_plugin.refresh()
    expect_vllms_answer(lanes, second, DEEPSEEK_V3, torch.randn(3, 64))
    assert vllm_plugin.report()[first.layer_name] == {"lanes": {"served": 5, "fallbacks": 0}}


@pytest.mark.skipif(not GPU, reason="needs a GPU, and this machine has none")
@pytest.mark.usefixtures("lane_server")
@pytest.mark.parametrize("mode", ["local", "lane", "shadow"])
def test_a_captured_layer_replays(model, mode):
    served, logits = model(mode), torch.randn(6, 64)
    layer = build(served, DEEPSEEK_V3)
    served.run(layer, logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = served.run(layer, logits)
    logits.normal_()
    graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, replayed, served.run(layer, logits)))
    assert vllm_plugin.report()[layer.layer_name].get("equal") == (18 if mode == "shadow" else None)


def test_shadow_mode_uses_vllms_answer_and_counts_ours(model):
    shadow = model("shadow")
    layer = build(shadow, GROUPS)
    logits = torch.cat([torch.randn(20, 64), torch.zeros(1, 64), torch.randn(9, 64).round()])
    _, ids = shadow.run(layer, logits)
    theirs = grouped_topk(logits, logits, 4, True, 8, 3)[1].sort().values
    config = moeroute.RouterConfig(num_experts=64, topk=4, num_expert_group=8, topk_group=3)
    ties = int((moeroute.local().route(config, logits).ids.sort().values != theirs).any(-1).sum())
    assert torch.equal(ids, theirs)
    assert GPU or ties > 0
    report = vllm_plugin.report()[layer.layer_name]
    assert [report[each] for each in shadow_mode.KINDS] == [30 - ties, ties, 0, 0]


def test_shadow_mode_counts_the_tokens_whose_experts_local_modes_gate_changes(model):
    gate = ReplicatedLinear(128, 64, bias=False, params_dtype=torch.bfloat16)
    local = model("local")
    ours, stock = local.layer(gate=gate, plain=True), local.stock_layer(gate=gate, plain=True)
    shadow = model("shadow").layer(gate=gate, plain=True)
    gate.weight.data.normal_(std=0.1)
    hidden = torch.randn(2000, 128).bfloat16()
    ids = [local.run(each, hidden, hidden)[1] for each in (ours, stock, shadow)]
    assert torch.equal(ids[1], ids[2])
    changed, report = (ids[0] != ids[1]).any(1).sum(), vllm_plugin.report()[shadow.layer_name]
    assert report["rounded"] + report["tied"] == changed > 10
    assert (report["equal"], report["different"]) == (2000 - changed, 0)
    assert report["rounded"] > 0


def test_a_layer_that_it_cannot_serve_is_reported(model):
    local = model("local")

    def first_experts(hidden_states, gating_output, topk, renormalize):
        ids = torch.arange(topk, device=gating_output.device).repeat(len(gating_output), 1)
        return gating_output.gather(1, ids), ids

    custom, monolithic = local.layer(custom_routing_function=first_experts), local.layer(plain=True)
    monolithic.routed_experts.quant_method.is_monolithic = True
    assert local.run(custom, torch.randn(1, 64))[1].tolist() == [[0, 1, 2, 3]]
    assert local.run(monolithic, torch.randn(1, 64))[1] is None
    report = vllm_plugin.report()
    assert report[custom.layer_name]["not_served"] == "its router is a CustomRoutingRouter"
    assert "routes inside its own kernel" in report[monolithic.layer_name]["not_served"]


@pytest.mark.parametrize("name", ["moeroute_balanced", "afd_balanced"])
def test_forced_balanced_routing(model, monkeypatch, name):
    monkeypatch.setattr(simulator.RoutingSimulator, "_routing_strategies", {})
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", name)
    monkeypatch.setenv("AFD_BENCHMARK_FORCE_LB_TOPN_PER_RANK", "6")
    router = model("local").layer().router

    def select(rows, dtype=None):
        return router.select_experts(torch.empty(rows, 128), torch.empty(rows, 64), dtype)

    weights, ids = select(2)
    assert (weights.tolist(), ids.tolist()) == ([[0.25] * 4] * 2, [[0, 1, 2, 3], [4, 5, 0, 1]])
    assert select(1)[1].data_ptr() == ids.data_ptr()
    assert select(300)[1].flatten().tolist() == [route % 6 for route in range(1200)]
    assert select(1, torch.int64)[1].dtype == torch.int64


def test_afd_plugins_own_strategy_is_left_alone(model, monkeypatch):
    monkeypatch.setattr(
        simulator.RoutingSimulator, "_routing_strategies", {"afd_balanced": "theirs"}
    )
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "afd_balanced")
    model("local")
    assert simulator.RoutingSimulator._routing_strategies["afd_balanced"] == "theirs"


def test_a_bad_setting_is_named(model):
    with pytest.raises(
        ValueError,
        match=r"MOEROUTE_VLLM must be one of \(local, lane, shadow, 1, 0, off\), got 'on'",
    ):
        model("on")


def test_it_does_nothing_until_it_is_turned_on():
    program = """
import sys, vllm.plugins
vllm.plugins.load_general_plugins()
sys.exit("moeroute.vllm_plugin" not in sys.modules or "moeroute.vllm_plugin.hooks" in sys.modules)
"""
    assert (
        subprocess.call([sys.executable, "-c", program], env={**os.environ, "MOEROUTE_VLLM": ""})
        == 0
    )
