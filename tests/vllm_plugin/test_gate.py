"""Local mode takes a layer's gate where it can, and says why where it cannot."""

from unittest import mock

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.lora.utils import from_layer
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from moeroute import vllm_plugin
from moeroute.vllm_plugin.spec import gate_of

GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 3}
OWN_TOPK = {"custom_routing_function": lambda gating_output, **_: gating_output.topk(4)}


def make_gate(kind=ReplicatedLinear, experts=64, **options):
    """Without vLLM's kernel for float32 weights on Hopper, which needs CuTe DSL."""
    with mock.patch.object(GateLinear, "_register_sm90_bf16x3_warmup", create=True):
        gate = kind(128, experts, **{"bias": False, "params_dtype": torch.bfloat16, **options})
    gate.allow_bf16x3_router_gemm = False
    return gate


def load(gate):
    for weight in gate.parameters():
        weight.data.normal_(std=0.1)


def best_experts(gate, hidden, bias=0):
    return (hidden.double() @ gate.weight.double().T + bias).topk(4).indices.sort().values


def chosen(model, layer, hidden, **options):
    return model.run(layer, hidden, hidden, **options)[1].long()


def entry(layer):
    return vllm_plugin.report()[layer.layer_name]


@pytest.fixture
def hidden(model):
    torch.manual_seed(1)
    return torch.randn(37, 128).bfloat16()


@pytest.mark.parametrize("kind", [ReplicatedLinear, GateLinear])
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": True}, {"params_dtype": torch.float32}],
    ids=["plain", "bias", "float32"],
)
def test_one_call_routes_from_weights_that_load_late_and_again(model, calls, hidden, kind, options):
    local, gate = model("local"), make_gate(kind, **options)
    layer = local.layer(gate=gate, plain=True)
    for _ in range(2):
        load(gate)
        bias = 0 if gate.bias is None else gate.bias
        assert torch.equal(chosen(local, layer, hidden), best_experts(gate, hidden, bias))
    gate.weight = torch.nn.Parameter(gate.weight.flip(0))
    assert torch.equal(chosen(local, layer, hidden), best_experts(gate, hidden, bias))
    assert calls == ["gate+topk"] * 3
    assert entry(layer)["taken"] == ["gate", "topk"]


def test_a_bias_that_the_gate_skips_is_not_added(model, hidden):
    local, gate = model("local"), make_gate(bias=True, skip_bias_add=True)
    layer = local.layer(gate=gate, plain=True)
    load(gate)
    assert torch.equal(chosen(local, layer, hidden), best_experts(gate, hidden))


def test_a_layer_with_shared_experts_gives_vllms_output(model, calls, hidden):
    local, gate = model("local"), make_gate(GateLinear, params_dtype=torch.float32)
    gate.set_out_dtype(torch.float32)
    options = {**GROUPS, "gate": gate, "shared_experts": torch.nn.Tanh(), "plain": True}
    layer, stock = local.layer(**options), local.stock_layer(**options)
    load(gate)
    torch.testing.assert_close(local.call(layer, hidden, hidden), local.call(stock, hidden, hidden))
    assert calls == ["gate+topk"]


def test_a_hash_layer_gets_our_logits(model, calls, hidden):
    local, gate, table = model("local"), make_gate(), torch.rand(10, 64).argsort()[:, :4].int()
    options = {"scoring_func": "sqrtsoftplus", "hash_indices_table": table, "plain": True}
    layer, outside = local.layer(gate=gate, **options), local.layer(**options)
    load(gate)
    tokens = torch.arange(37) % 10
    output = local.call(layer, hidden, hidden, input_ids=tokens)
    assert sorted(calls) == ["gate", "topk_hash"]
    logits = hidden.float() @ gate.weight.float().T
    torch.testing.assert_close(output, local.call(outside, hidden, logits, input_ids=tokens))


def test_logits_that_other_code_uses_are_computed_once(model, calls, hidden):
    seen = []

    class Exchanging(MoERunner):
        def _maybe_dispatch(self, hidden_states, router_logits):
            seen.extend([router_logits.shape, torch.cat([router_logits])])
            return super()._maybe_dispatch(hidden_states, -router_logits)

    local, gate = model("local"), make_gate()
    layer = local.layer(gate=gate, runner_cls=Exchanging, plain=True)
    load(gate)
    assert torch.equal(chosen(local, layer, hidden), best_experts(gate, -hidden))
    assert calls == ["gate", "topk"]
    assert seen[0] == (37, 64)
    torch.testing.assert_close(seen[1], hidden.float() @ gate.weight.float().T)


def test_a_tokens_output_does_not_depend_on_its_batch(model, hidden):
    local, gate = model("local"), make_gate()
    layer = local.layer(gate=gate, plain=True)
    load(gate)
    alone = [local.call(layer, row, row) for row in hidden.split(1)]
    assert torch.equal(torch.cat(alone), local.call(layer, hidden, hidden))


class Negated(UnquantizedLinearMethod):
    def apply(self, layer, x, bias=None):
        return -super().apply(layer, x, bias)


class OwnGate(ReplicatedLinear):
    def forward(self, x):
        return super().forward(-x)


class OwnStep(MoERunner):
    def _forward_impl(self, hidden_states, *others, **options):
        return super()._forward_impl(-hidden_states, *others, **options)


def quantised(gate):
    gate.quant_method = Negated()


def hooked(gate):
    gate.register_forward_pre_hook(lambda _, given: -given[0])


def transposed(gate):
    gate.weight.data = gate.weight.data.T.contiguous().T


@pytest.mark.parametrize(
    ("kind", "change", "options", "reason"),
    [
        (OwnGate, None, GROUPS, "its gate is a OwnGate"),
        (ReplicatedLinear, quantised, GROUPS, "its gate is computed by Negated"),
        (ReplicatedLinear, hooked, GROUPS, "other code has hooked its gate"),
        (ReplicatedLinear, transposed, GROUPS, "are not laid out in rows"),
        (
            ReplicatedLinear,
            None,
            {**GROUPS, "runner_cls": OwnStep},
            "a OwnStep, has a step of its own",
        ),
        (ReplicatedLinear, None, OWN_TOPK, "its logits go to a top-k of vLLM's"),
    ],
)
def test_a_gate_that_is_left_still_runs(model, warnings, hidden, kind, change, options, reason):
    local, gate = model("local"), make_gate(kind, params_dtype=torch.float32)
    options = {**options, "gate": gate, "plain": True, "params_dtype": torch.float32}
    layer, stock = local.layer(**options), local.stock_layer(**options)
    load(gate)
    if change:
        change(gate)
    assert torch.equal(chosen(local, layer, hidden.float()), chosen(local, stock, hidden.float()))
    assert reason in entry(layer)["left"]["gate"]
    assert sum(reason in each for each in warnings()) == 1


def test_a_gate_of_another_dtype_is_left(model, hidden):
    local, gate = model("local"), make_gate(GateLinear, params_dtype=torch.float16)
    gate.set_out_dtype(torch.float32)
    layer = local.layer(gate=gate, plain=True)
    load(gate)
    local.call(layer, hidden, hidden)
    assert entry(layer)["left"]["gate"] == (
        "its gate's weight is torch.float16, and its hidden states torch.bfloat16"
    )


def test_a_gate_that_was_repacked_or_is_too_wide_is_left(model):
    repacked, wide = make_gate(), ReplicatedLinear(32_769, 2, params_dtype=torch.bfloat16)
    repacked.weight.data = torch.empty(0).bfloat16()
    assert (
        gate_of(repacked)
        .why_unsupported(torch.empty(1, 128).bfloat16())
        .endswith("to the shape [0]")
    )
    assert (
        gate_of(wide)
        .why_unsupported(torch.empty(1, 32_769).bfloat16())
        .endswith("32769, is over 32768")
    )


def test_a_model_that_computes_its_logits_is_warned_of_once(model, calls, warnings):
    local = model("local")
    layers = [local.layer(plain=True) for _ in range(3)]
    for layer in layers * 2:
        local.run(layer, torch.randn(3, 64))
        assert entry(layer)["left"]["gate"] == "the model computes its logits itself"
    assert calls == ["topk"] * 6
    assert sum("computes its logits" in each for each in warnings()) == 1


def test_a_gate_that_is_fused_with_the_shared_experts_is_left(model, calls, hidden):
    local, gate, shared = model("local"), make_gate(experts=63), make_gate(experts=1)
    layer = local.layer(gate=gate, shared_expert_gate=shared, plain=True)
    load(gate)
    load(shared)
    if hasattr(layer, "process_weights_after_loading"):
        layer.process_weights_after_loading()
    local.call(layer, hidden, hidden)
    assert calls == ["topk"]
    assert entry(layer)["left"]["gate"] == "its gate is fused with that of its shared experts"


def test_a_gate_with_lora_is_left(model, calls, hidden):
    class Adapter:
        def add_lora_linear(self, output, *others):
            return output.neg_()

    local, gate = model("local"), make_gate(params_dtype=torch.float32)
    layer = local.layer(gate=gate, plain=True, params_dtype=torch.float32)
    load(gate)
    layer.gate = from_layer(gate, 1, LoRAConfig(lora_dtype=torch.float32), [])
    layer.gate.set_mapping(Adapter())
    assert torch.equal(chosen(local, layer, hidden.float()), best_experts(gate, -hidden))
    assert calls == ["topk"]
    assert entry(layer)["left"]["gate"] == "its gate is a ReplicatedLinearWithLoRA"


@pytest.mark.usefixtures("lane_server")
@pytest.mark.parametrize(("mode", "expected"), [("lane", []), ("shadow", ["gate", "topk", "topk"])])
def test_other_modes_keep_vllms_gate(model, calls, hidden, mode, expected):
    served, gate = model(mode), make_gate(params_dtype=torch.float32)
    options = {**GROUPS, "gate": gate, "plain": True, "params_dtype": torch.float32}
    layer, stock = served.layer(**options), served.stock_layer(**options)
    load(gate)
    assert torch.equal(chosen(served, layer, hidden.float()), chosen(served, stock, hidden.float()))
    assert calls == expected
