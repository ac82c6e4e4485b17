"""The plugin finds every layer, disturbs no other feature, and says when it does not fit."""

import os
import sys

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.worker.worker_base import WorkerBase

from moeroute import vllm_plugin
from moeroute._engine import settings
from moeroute.vllm_plugin import hooks

GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 3}


class ModelsRunner(MoERunner):
    pass


def entry(layer):
    return vllm_plugin.report()[layer.layer_name]


def test_a_models_own_runner_is_served(model, calls):
    local = model("local")
    layer = local.layer(runner_cls=ModelsRunner, plain=True)
    local.run(layer, torch.randn(3, 64))
    assert type(layer) is ModelsRunner
    assert calls == entry(layer)["taken"] == ["topk"]


def test_another_plugins_runner_is_served(model, calls, monkeypatch):
    monkeypatch.setitem(op_registry_oot, "MoERunner", ModelsRunner)
    local = model("local")
    layer = local.layer(plain=True)
    local.run(layer, torch.randn(3, 64))
    assert type(layer) is ModelsRunner
    assert calls == ["topk"]


@pytest.mark.parametrize("mode", ["local", "lane", "shadow"])
def test_a_runner_that_passes_its_router_by_is_reported(model, warnings, mode):
    class Bypassing(MoERunner):
        def _forward_impl(self, hidden_states, *others):
            return hidden_states.clone()

    served = model(mode)
    layer = served.layer(runner_cls=Bypassing)
    served.run(layer, torch.randn(3, 64))
    assert entry(layer)["not_served"] == "its runner did not call its router"
    assert any("its runner did not call its router" in each for each in warnings())


def test_a_router_that_is_put_in_later_is_reported(model, calls):
    local = model("local")
    layer = local.layer(plain=True)
    layer.router = local.stock_layer(**GROUPS).router
    local.run(layer, torch.randn(3, 64))
    assert calls == []
    assert entry(layer)["not_served"] == "its router was replaced after it was built"


def test_a_models_own_decode_kernel_is_warned_of(model, warnings, monkeypatch):
    local = model("local")
    monkeypatch.setattr(local.config.kernel_config, "monokernel", True, raising=False)
    local.layer()
    (warning,) = warnings()
    assert "--monokernel" in warning


def test_a_model_may_call_the_router_itself(model):
    layer, logits = model("local").layer(), torch.randn(3, 64)
    assert entry(layer)["taken"] == []
    _, ids = layer.router.select_experts(torch.empty(3, 128), logits)
    assert torch.equal(ids.long(), logits.topk(4).indices)
    unreached = dict.fromkeys(["gate", "alignment", "combine"], "no step has reached it")
    assert entry(layer) == {"taken": ["topk"], "left": unreached}


def test_a_router_beyond_a_limit_is_left(model, calls):
    local, logits = model("local"), torch.randn(3, 64)
    layer = local.layer(**{**GROUPS, "top_k": 40, "topk_group": 8}, plain=True)
    assert torch.equal(local.run(layer, logits)[1].long(), logits.topk(40).indices.sort().values)
    assert calls == []
    assert "got 40" in entry(layer)["not_served"]


@pytest.mark.parametrize("runner", [MoERunner, ModelsRunner])
def test_lora_wraps_a_served_layer(model, calls, runner):
    local, lora = model("local"), LoRAConfig(lora_dtype=torch.float16)
    shape = {"num_experts": 16, "top_k": 2, "params_dtype": torch.float16}
    layer, hidden = local.layer(runner_cls=runner, plain=False, **shape), torch.randn(5, 128).half()
    assert FusedMoEWithLoRA.can_replace_layer(layer, lora, ["w1", "w3"])
    assert FusedMoE3DWithLoRA.can_replace_layer(layer, lora, ["w13"])
    logits = torch.randn(5, 16)
    expected = local.call(layer, hidden, logits)
    assert torch.equal(local.call(FusedMoEWithLoRA(layer), hidden, logits), expected)
    assert calls == ["topk", "_align_into", "topk+align"]


def test_rays_actors_get_our_settings_and_keep_the_users(model, monkeypatch):
    names = {"MOEROUTE_VLLM_SERVER", "AFD_BENCHMARK_FORCE_LB_TOPN_PER_RANK", "THEIR_OWN"}
    for name in names:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "THEIR_")
    model("local")
    once = os.environ["VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"]
    model("local")
    assert os.environ["VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"] == once
    assert get_env_vars_to_copy() >= {"MOEROUTE_VLLM", *names}


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("local", "MOEROUTE_VLM"),
        ("local", "MOEROUTE_VLLM_SERVER"),
        ("local", "MOEROUTE_AFD_METRICS"),
        ("off", "MOEROUTE_LEAVE"),
    ],
)
def test_a_variable_without_an_effect_is_named(model, warnings, monkeypatch, mode, name):
    monkeypatch.setattr(settings, "_consulted", set(settings._NOT_A_PLUGINS))
    monkeypatch.setenv(name, "gate")
    model(mode)
    (warning,) = warnings()
    assert repr(name) in warning


def test_one_line_says_what_was_taken_once_every_layer_has_run(model, warnings, caplog):
    local = model("local")
    layers = [
        local.layer(plain=True),
        local.layer(
            plain=True, custom_routing_function=lambda gating_output, **_: gating_output.topk(4)
        ),
    ]
    with caplog.at_level("INFO", "vllm.plugins.moeroute"):
        for layer in layers * 2:
            local.run(layer, torch.randn(3, 64))
    assert [each for each in caplog.messages if "has taken" in each] == [
        "moeroute, in local mode, has taken of 2 MoE layers: topk (in 1). "
        "It has left to vLLM: gate, topk (in 1), alignment, combine."
    ]


@pytest.fixture
def unhooked(monkeypatch):
    """vLLM as it was before the plugin loaded."""
    monkeypatch.delattr(WorkerBase, "moeroute_report")
    monkeypatch.setattr(MoERunner, "__init__", MoERunner.__init__.__wrapped__)
    for path, name in (*hooks._IN_A_STEP, (MoERunner.__module__, "get_layer_from_name")):
        if hasattr(wrapper := getattr(sys.modules.get(path), name, None), "__wrapped__"):
            monkeypatch.setattr(sys.modules[path], name, wrapper.__wrapped__)
    monkeypatch.setattr(hooks, "_unwrapped", [])


@pytest.mark.usefixtures("unhooked")
def test_it_stands_aside_for_a_router_that_it_does_not_fit(model, calls, warnings, monkeypatch):
    monkeypatch.setattr(BaseRouter, "_compute_routing", lambda self, batch: None)
    local = model("local")
    local.run(local.layer(**GROUPS), torch.randn(3, 64))
    assert calls == []
    (warning,) = warnings()
    assert "moeroute serves no layer" in warning
    assert "got (self, batch)" in warning


@pytest.mark.usefixtures("unhooked")
def test_it_leaves_only_an_alignment_that_it_does_not_fit(model, calls, warnings, monkeypatch):
    monkeypatch.delattr(triton_moe, "moe_align_block_size")
    local = model("local")
    (warning,) = warnings()
    assert "has no moe_align_block_size" in warning
    local.run(local.layer(plain=True), torch.randn(3, 64))
    assert calls == ["topk"]


def test_it_stands_aside_for_a_vllm_that_lacks_a_module(model, warnings, monkeypatch):
    monkeypatch.delattr(vllm_plugin, "hooks")
    monkeypatch.delitem(sys.modules, "moeroute.vllm_plugin.hooks")
    monkeypatch.setitem(sys.modules, MoERunner.__module__, None)
    model("local")
    (warning,) = warnings()
    assert "moeroute serves no layer" in warning
    assert MoERunner.__module__ in warning
