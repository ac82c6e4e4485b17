"""A layer's step sums its routed experts, scales that and adds the shared ones, in one kernel."""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moeroute import ops

SCALE = 2.5
SHAPE = {"num_experts": 16, "top_k": 2, "params_dtype": torch.float32}
SCALED = {"routed_scaling_factor": SCALE, "apply_routed_scale_to_output": True}


class ModelsRunner(MoERunner):
    pass


@pytest.fixture
def sums(monkeypatch):
    """For each call of `combine`, how many rows a token has, and whether it adds shared experts."""
    made, real = [], ops._combine_into

    def combine(rows, weights, table, shared, *others, topk, scale):
        made.append((topk, shared is not None))
        real(rows, weights, table, shared, *others, topk=topk, scale=scale)

    monkeypatch.setattr(ops, "_combine_into", combine)
    return made


def pair(local, **options):
    options = {**SHAPE, **SCALED, "shared_experts": torch.nn.Tanh(), "plain": False, **options}
    return local.layer(**options), local.stock_layer(**options)


def outputs(local, layers, dtype=torch.float32):
    hidden, logits = torch.randn(5, 128).to(dtype), torch.randn(5, 16)
    return [local.call(each, hidden, logits) for each in layers]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({}, [(2, True)], id="triton"),
        pytest.param({"plain": True}, [(1, True)], id="experts_with_their_own_sum"),
        pytest.param({"shared_experts": None}, [(2, False)], id="no_shared_experts"),
        pytest.param({"params_dtype": torch.float16}, [(2, False)], id="float16"),
        pytest.param({"routed_output_transform": torch.nn.Tanh()}, [(2, False)], id="a_transform"),
        pytest.param({"runner_cls": ModelsRunner}, [(2, False)], id="a_models_runner"),
    ],
)
def test_the_output_is_vllms(model, sums, options, expected):
    local = model("local")
    ours, theirs = outputs(
        local, pair(local, **options), options.get("params_dtype", torch.float32)
    )
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-3)
    assert sums == expected


def test_a_model_that_calls_the_step_itself_gets_the_two_outputs_apart(model, sums):
    local, hidden, logits = model("local"), torch.randn(5, 128), torch.randn(5, 16)
    layers = pair(local)
    outputs(local, layers)
    with set_forward_context(None, local.config, num_tokens=5), torch.inference_mode():
        ours, theirs = (each._forward_impl(hidden, logits, hidden) for each in layers)
    torch.testing.assert_close(ours, theirs)
    assert sums == [(2, True), (2, False)]


def test_a_compiled_model_adds_the_shared_experts_once(model, sums):
    local = model("local")
    ours, stock = pair(local)
    with torch.compiler.set_stance("default"):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(*outputs(local, (compiled, stock)))
    assert sums == [(2, True)]


def test_vllm_keeps_each_settings_compiled_model_apart(model, monkeypatch):
    local = model("local")
    key = getattr(local.config, "compute_hash", None) or local.config.compile_factors
    keys = [repr(key())]
    for left in ("", "combine", "gate"):
        monkeypatch.setenv("MOEROUTE_LEAVE", left)
        local.layer(plain=True)
        keys.append(repr(key()))
    assert len(set(keys)) == 4
