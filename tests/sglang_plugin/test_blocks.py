"""SGLang's real MoE blocks on a CPU, before and after the plugin adopts them."""

import logging
import types

import pytest
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.layers.moe import topk as routers
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import deepseek_v2, gpt_oss, granitemoe, qwen3_moe

from moeroute._engine.layer import report
from moeroute._engine.settings import Settings
from moeroute.sglang_plugin import blocks

HIDDEN, EXPERTS, TOKENS = 64, 16, 40
# On a CPU SGLang's experts are plain torch.
LEFT = dict.fromkeys(
    ("alignment", "combine"), "its experts (UnquantizedFusedMoEMethod) have one of their own"
)


def qwen3(**more):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    return qwen3_moe.Qwen3MoeSparseMoeBlock(
        0, transformers.Qwen3MoeConfig(hidden_size=HIDDEN, **sizes, **more)
    )


def deepseek(topk_method="noaux_tc", scoring_func="sigmoid", norm_topk_prob=True):
    config = transformers.DeepseekV3Config(
        hidden_size=HIDDEN,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=4,
        moe_intermediate_size=32,
        n_group=4,
        topk_group=2,
        norm_topk_prob=norm_topk_prob,
        topk_method=topk_method,
        scoring_func=scoring_func,
        architectures=["DeepseekV3ForCausalLM"],
    )
    return deepseek_v2.DeepseekV2MoE(config, 0)


def oss():
    config = transformers.GptOssConfig(
        hidden_size=HIDDEN, num_local_experts=EXPERTS, intermediate_size=32, dtype=torch.float32
    )
    config.swiglu_limit = 7.0
    return gpt_oss.GptOssSparseMoeBlock(0, config)


FAMILIES = {
    "qwen3": qwen3,
    "qwen3, renormalised": lambda: qwen3(norm_topk_prob=True),
    "deepseek-v3": deepseek,
    "deepseek-v2": lambda: deepseek("group_limited_greedy", "softmax", False),
    "gpt-oss": oss,
    "granite": lambda: granitemoe.GraniteMoeMoE(EXPERTS, 4, HIDDEN, 32, 0),
}
families = pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)


def filled(block):
    for each in block.parameters():
        each.normal_(std=0.15)
    return block


def adopted(block, mode="local", leave=()):
    blocks.adopt(torch.nn.ModuleDict({"mlp": block}), Settings(mode, leave=frozenset(leave)))
    return block


def routes(block, states, **more):
    """In the order of the ids."""
    logits = (block.router if hasattr(block, "router") else block.gate)(states)
    weights, ids, _ = block.topk(states, logits[0] if type(logits) is tuple else logits, **more)
    ids, order = ids.long().sort(1)
    return weights.gather(1, order).where(ids >= 0, 0), ids


def assert_same_routes(block, mode="local", **more):
    states = torch.randn(TOKENS, HIDDEN)
    expected = routes(block, states, **more)
    torch.testing.assert_close(routes(adopted(block, mode), states, **more), expected)
    return expected[1]


@families
def test_a_block_gives_its_own_output(make, caplog):
    block, states = filled(make()), torch.randn(TOKENS, HIDDEN)
    expected = block(states.clone())
    assert expected.abs().mean() > 0.01
    with caplog.at_level(logging.INFO):
        torch.testing.assert_close(adopted(block)(states.clone()), expected)
    assert report() == {"mlp": {"taken": ["gate", "topk"], "left": LEFT}}
    assert "has taken of 1 MoE layers: gate, topk. It has left to SGLang: alignment," in caplog.text


def test_the_logits_are_not_rounded_to_bfloat16():
    block, states = filled(qwen3()).bfloat16(), torch.randn(4096, HIDDEN).bfloat16()
    exact = (states.double() @ block.gate.weight.double().T).topk(4).indices.sort(1).values
    assert not torch.equal(routes(block, states)[1], exact)
    assert torch.equal(routes(adopted(block), states)[1], exact)


@families
def test_shadow_mode_compares_every_token_and_changes_nothing(make):
    block, states = filled(make()), torch.randn(TOKENS, HIDDEN)
    expected = block(states.clone())
    assert torch.equal(adopted(block, "shadow")(states.clone()), expected)
    entry = report()["mlp"]
    assert (entry["compared"], entry["equal"], entry["different"]) == (["gate", "topk"], TOKENS, 0)


def test_shadow_mode_sees_a_difference(monkeypatch):
    stock = routers.fused_topk_native
    monkeypatch.setattr(
        routers,
        "fused_topk_native",
        lambda gating_output, **named: stock(gating_output=-gating_output, **named),
    )
    adopted(filled(qwen3()), "shadow")(torch.randn(TOKENS, HIDDEN))
    assert report()["mlp"]["different"] == TOKENS


@pytest.mark.parametrize(("stage", "taken"), [("gate", ["topk"]), ("topk", [])])
def test_a_stage_can_be_left(stage, taken):
    block, states = filled(deepseek()), torch.randn(TOKENS, HIDDEN)
    expected = block(states.clone())
    torch.testing.assert_close(adopted(block, leave=[stage])(states.clone()), expected)
    assert report()["mlp"]["taken"] == taken
    assert report()["mlp"]["left"][stage] == "MOEROUTE_LEAVE names it"


@pytest.mark.parametrize("mode", ["local", "shadow"])
def test_a_scale_that_the_experts_do_not_apply_is_in_the_weights(mode):
    block = filled(deepseek())
    block.topk.topk_config.apply_routed_scaling_factor_on_output = True
    assert_same_routes(block, mode)
    torch.testing.assert_close(routes(block, torch.randn(1, HIDDEN))[0].sum().item(), 2.5)
    assert report()["mlp"].get("different", 0) == 0


@families
def test_padding_that_the_forward_context_tells_of_gets_no_experts(make):
    with forward_context(ForwardContext(None, lambda: torch.tensor(7, dtype=torch.int32))):
        ids = assert_same_routes(filled(make()))
    assert (ids[:7] >= 0).all()
    assert (ids[7:] == -1).all()


def test_an_empty_batch():
    assert routes(adopted(filled(deepseek())), torch.empty(0, HIDDEN))[1].shape == (0, 4)


def watch_routes(monkeypatch):
    resources, captured, recorded = runtime_context.get_resources(), [], []
    capturer = types.SimpleNamespace(
        capture=lambda layer_id, topk_indices: captured.append(topk_indices.clone())
    )
    recorder = types.SimpleNamespace(on_select_experts=lambda topk_ids: recorded.append(topk_ids))
    monkeypatch.setattr(resources, "experts_capturer", capturer)
    monkeypatch.setattr(resources, "expert_distribution_recorder", recorder)
    return captured, recorded


@pytest.mark.parametrize("algorithm", ["static", "dynamic"])
def test_logical_ids_are_captured_and_slots_are_recorded(flags, monkeypatch, algorithm):
    slots = torch.arange(EXPERTS).flip(0)[None]
    flags("moe", ep_dispatch_algorithm=algorithm, enable_eplb=True)
    runtime_context.get_resources().expert_location_metadata = ExpertLocationMetadata._init_raw(
        1, slots, slots[..., None]
    )
    captured, recorded = watch_routes(monkeypatch)
    ids = assert_same_routes(filled(qwen3()))
    assert report()["mlp"]["taken"] == ["gate", "topk"]
    assert len(captured) == len(recorded) == 2
    assert torch.equal(recorded[1].long().sort(1).values, ids)
    assert torch.equal((EXPERTS - 1 - captured[1].long()).sort(1).values, ids)


def test_a_draft_layer_captures_nothing(monkeypatch):
    captured, _ = watch_routes(monkeypatch)
    block = filled(qwen3())
    block.topk.topk_config.allow_routed_experts_capture = False
    assert_same_routes(block)
    assert (report()["mlp"]["taken"], captured) == (["gate", "topk"], [])


def test_a_token_is_routed_the_same_in_any_batch(flags):
    flags("deterministic", enable_deterministic_inference=True)
    block, states = adopted(filled(deepseek())), torch.randn(TOKENS, HIDDEN)
    for alone, among in zip(routes(block, states[:1]), routes(block, states), strict=True):
        assert torch.equal(alone[0], among[0])


def with_shared_expert(**more):
    fused = SharedExpertsConfig(num_fused_shared_experts=1)
    with runtime_context.get_model().override(shared_experts=fused):
        return filled(deepseek(**more))


@pytest.mark.parametrize("mode", ["local", "shadow"])
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"apply_routed_scaling_factor_on_output": True},
        {"fused_shared_experts_scaling_factor": 0.125},
    ],
    ids=["plain", "scaled", "on eight ranks"],
)
def test_a_fused_shared_expert_gets_its_route(mode, rules):
    block = with_shared_expert()
    vars(block.topk.topk_config).update(rules)
    assert (assert_same_routes(block, mode)[:, -1] == EXPERTS).all()
    assert {"gate", "topk"}.isdisjoint(report()["mlp"]["left"])
    assert report()["mlp"].get("different", 0) == 0


def test_sglang_adds_a_shared_expert_that_each_rank_has(monkeypatch):
    block = with_shared_expert()
    monkeypatch.setattr(routers, "has_per_rank_fused_shared_slots", bool)
    ids = assert_same_routes(block)
    assert ids.shape == (TOKENS, 5)
    assert (ids[:, -1] == EXPERTS).all()
    assert report()["mlp"]["taken"] == ["gate", "topk"]


def test_a_fused_shared_expert_is_captured_but_not_recorded(monkeypatch):
    captured, recorded = watch_routes(monkeypatch)
    assert_same_routes(with_shared_expert())
    for theirs, ours in (captured, recorded):
        assert torch.equal(ours.long().sort(1).values, theirs.long().sort(1).values)
    assert (captured[1].shape[1], recorded[1].shape[1]) == (5, 4)


def test_a_shared_expert_whose_weight_differs_by_router_is_left():
    assert_same_routes(with_shared_expert(norm_topk_prob=False))
    assert "fused shared experts" in report()["mlp"]["not_served"]


def test_a_bias_for_each_token_is_left():
    assert_same_routes(filled(deepseek()), dynamic_expert_bias=torch.randn(TOKENS, EXPERTS))
    assert report()["mlp"]["not_served"] == "each token has its own bias"


def test_a_models_own_routing_function_is_left():
    block = filled(qwen3())
    block.topk.topk_config.custom_routing_function = lambda gating_output, topk, **_: (
        -gating_output
    ).topk(topk)
    assert_same_routes(block)
    assert "function of its own" in report()["mlp"]["not_served"]


def test_experts_that_route_by_themselves_get_real_logits_and_a_warning(caplog):
    block = filled(qwen3())
    block.topk.topk_config.output_format = routers.TopKOutputFormat.BYPASSED
    assert type(adopted(block).gate(torch.randn(1, HIDDEN))[0]) is torch.Tensor
    assert "its experts route inside their own kernel" in caplog.text


def test_simulated_routing_is_left(flags):
    flags("moe", ep_dispatch_algorithm="fake")
    adopted(qwen3())
    assert report()["mlp"]["not_served"] == "its routing is simulated"


def test_routing_that_a_variable_simulates_is_left(monkeypatch):
    monkeypatch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1")
    adopted(qwen3())
    assert report()["mlp"]["not_served"] == "its routing is simulated"


def test_packed_ids_are_left():
    block = qwen3()
    block.topk.topk_config.fused_gate_packed_ids = True
    adopted(block)
    assert "DeepSeek-V4.1" in report()["mlp"]["not_served"]


def test_another_block_keeps_its_gate():
    block = filled(qwen3())
    block.__class__ = type("Other", (type(block),), {})
    assert_same_routes(block)
    assert report()["mlp"]["taken"] == ["topk"]


def test_a_hook_on_the_gate_gets_sglangs_logits():
    block = filled(qwen3())
    block.gate.register_forward_hook(lambda module, given, output: (-output[0], None))
    assert_same_routes(block)
    assert report()["mlp"]["left"]["gate"] == "other code has hooked its gate"


def test_reloaded_weights_are_used():
    block, stock, states = adopted(filled(deepseek())), filled(deepseek()), torch.randn(9, HIDDEN)
    block(states.clone())
    block.load_state_dict(stock.state_dict())
    torch.testing.assert_close(block(states.clone()), stock(states.clone()))


def test_what_goes_past_the_plugin_is_named(caplog):
    block = adopted(qwen3())
    blocks.warn_of_unreached.__wrapped__()
    assert "has run a step without its select_experts" in caplog.text
    block.topk = torch.nn.Identity()
    adopted(block)
    assert "layers that have a Identity" in caplog.text
    adopted(torch.nn.Linear(1, 1))
    assert "serves no layer" in caplog.text
