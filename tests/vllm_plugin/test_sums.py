"""An FFN worker's layer scales its routed output and adds its shared one in a single launch."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moeroute.vllm_plugin import hooks

SCALE = 2.5


class ModelsRunner(MoERunner):
    pass


class Arithmetic(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("add", "mul_"):
            self.calls.append(function.__name__)
        return function(*arguments, **options or {})


def output(local, shared, routed, *, fused, **options):
    """What a layer makes of its experts' outputs, and by which operations."""
    layer = local.layer(
        plain=True, routed_scaling_factor=SCALE, apply_routed_scale_to_output=True, **options
    )
    outputs = routed.clone() if shared is None else (shared.clone(), routed.clone())
    layer._forward_entry = lambda *_: outputs
    if fused:
        hooks.fuse_sums([layer])
    with Arithmetic() as arithmetic:
        return local.call(layer, routed, torch.zeros(len(routed), 64)), arithmetic.calls


def outputs(dtype):
    """Of the shared and the routed experts. No sum of them needs rounding."""
    return (torch.randint(-16, 16, (5, 128)).to(dtype) for _ in range(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_operation_gives_what_vllms_two_do(model, dtype):
    local, (shared, routed) = model("local"), outputs(dtype)
    for fused, expected in ((False, ["mul_", "add"]), (True, ["add"])):
        result, calls = output(local, shared, routed, fused=fused)
        assert torch.equal(result, shared + SCALE * routed)
        assert calls == expected


@pytest.mark.parametrize(
    ("dtype", "has_shared", "options"),
    [
        pytest.param(torch.float16, True, {}, id="float16"),
        pytest.param(torch.bfloat16, False, {}, id="no_shared_experts"),
        pytest.param(
            torch.bfloat16, True, {"routed_output_transform": torch.nn.Tanh()}, id="a_transform"
        ),
        pytest.param(torch.bfloat16, True, {"runner_cls": ModelsRunner}, id="a_models_runner"),
    ],
)
def test_any_other_layer_keeps_vllms_operations(model, dtype, has_shared, options):
    local, (shared, routed) = model("local"), outputs(dtype)
    ours, stock = (
        output(local, shared if has_shared else None, routed, fused=fused, **options)
        for fused in (True, False)
    )
    assert torch.equal(ours[0], stock[0])
    assert ours[1] == stock[1]


def test_it_stands_aside_for_a_runner_that_it_does_not_fit(model, warnings, monkeypatch):
    local, (shared, routed) = model("local"), outputs(torch.bfloat16)
    name = "_maybe_apply_routed_scale_to_output"
    monkeypatch.setattr(MoERunner, name, lambda self, *both: both, raising=False)
    assert torch.equal(output(local, shared, routed, fused=True)[0], shared + routed)
    (warning,) = warnings()
    assert f"{name} must take (self, shared_output, fused_output), got (self, both)" in warning
