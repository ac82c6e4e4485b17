"""Models that compute their logits themselves, or have a routing function of their own."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.model_executor.layers.linear import ReplicatedLinear

from moeroute import vllm_plugin
from moeroute.vllm_plugin import own_gates

BLOCKS = {
    "gpt_oss.MLPBlock": "router",
    "glm4_moe.Glm4MoE": "gate",
    "granitemoe.GraniteMoeMoE": "gate",
    "llama4.Llama4MoE": "router",
    "minimax_m2.MiniMaxM2MoE": "gate",
    "mixtral.MixtralMoE": "gate",
    "nemotron_h.NemotronHMoE": "gate",
    "olmoe.OlmoeMoE": "gate",
}


def find(path):
    module, name = path.split(".")
    for each in (f"model_executor.models.{module}", f"models.{module}.common.model"):
        try:
            return getattr(importlib.import_module(f"vllm.{each}"), name)
        except ModuleNotFoundError:
            continue
    pytest.skip(f"needs {path}, which vLLM {vllm.__version__} lacks")


def block_of(path, experts):
    """With the model's own `forward`."""
    block = find(path).__new__(find(path))
    torch.nn.Module.__init__(block)
    block.is_sequence_parallel, block.hidden_size, block.experts = False, 128, experts
    pairs = not path.startswith("gpt_oss")
    gate = ReplicatedLinear(128, 64, params_dtype=torch.float32, return_bias=pairs)
    setattr(block, BLOCKS[path], gate)
    torch.manual_seed(0)
    for weight in gate.parameters():
        weight.data.normal_(std=0.1)
    return block


@pytest.mark.parametrize("path", BLOCKS)
def test_a_models_own_gate_is_in_the_one_call(model, calls, path):
    if (vllm.__version__, path) == ("0.26.0", "glm4_moe.Glm4MoE"):
        pytest.skip("needs a later vLLM, whose GLM has one of vLLM's linear layers for a gate")
    local, hidden, options = (
        model("local"),
        torch.randn(9, 128),
        {"plain": True, "params_dtype": torch.float32},
    )
    ours, stock = (block_of(path, each(**options)) for each in (local.layer, local.stock_layer))
    expected = local.call(stock, hidden)
    torch.testing.assert_close(local.call(ours, hidden), expected)
    with torch.compiler.set_stance("default"):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(local.call(compiled, hidden), expected)
    assert calls == ["gate+topk"] * 2
    assert vllm_plugin.report()[ours.experts.layer_name]["taken"] == ["gate", "topk"]


@pytest.mark.parametrize("why", ["hooked", "own_topk"])
def test_such_a_gate_still_runs_where_it_is_left(model, calls, why):
    local, hidden, options = (
        model("local"),
        torch.randn(9, 128),
        {"plain": True, "params_dtype": torch.float32},
    )
    if why == "own_topk":
        options["custom_routing_function"] = lambda gating_output, **_: gating_output.topk(4)
    blocks = [
        block_of("mixtral.MixtralMoE", each(**options)) for each in (local.layer, local.stock_layer)
    ]
    for block in blocks if why == "hooked" else ():
        block.gate.register_forward_hook(lambda _, given, output: (-output[0], None))
    torch.testing.assert_close(*(local.call(each, hidden) for each in blocks))
    assert "gate" in vllm_plugin.report()[blocks[0].experts.layer_name]["left"]


def test_a_release_whose_model_changes_its_logits_keeps_its_gate():
    class MixtralMoE:
        __module__ = "vllm.model_executor.models.mixtral"

        def forward(self, hidden_states):
            router_logits, _ = self.gate(hidden_states)
            router_logits = router_logits.sigmoid()
            return self.experts(hidden_states, router_logits)

    assert own_gates.name_in(MixtralMoE) is None


@pytest.mark.parametrize("name", ["llama4", "gemma4"])
def test_a_models_own_routing_function_gives_its_weights(model, calls, name):
    if name == "llama4":
        function = find("llama4.Llama4MoE").custom_routing_function
    elif hasattr(router := find("gemma4.Gemma4Router"), "routing_function"):
        function = router.routing_function.__get__(SimpleNamespace(per_expert_scale=torch.rand(64)))
    else:
        pytest.skip(
            f"needs Gemma 4's function to be a method, as in vLLM {vllm.__version__} it is not"
        )
    local, logits = model("local"), torch.randn(9, 64)
    options = {"custom_routing_function": function, "plain": True, "params_dtype": torch.float32}
    hidden = torch.randn(9, 128)
    ours, theirs = (
        local.run(each(**options), logits, hidden) for each in (local.layer, local.stock_layer)
    )
    torch.testing.assert_close(ours, theirs)
    assert calls == ["topk"]
