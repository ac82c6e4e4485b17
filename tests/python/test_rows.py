"""quantize, permute and combine: as a Router's methods, and as torch ops."""

import ml_dtypes
import numpy as np
import pytest
import torch

import moeroute
from moeroute import ops


@pytest.fixture(params=["local", "unix", "tcp"])
def router(request):
    if request.param == "local":
        yield moeroute.local()
        return
    with moeroute.connect(getattr(request.getfixturevalue("server"), request.param)) as connected:
        yield connected


def batch(device, tokens=7, dtype=torch.bfloat16):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, 6, (tokens, 3), dtype=torch.int32, device=device)
    return (
        torch.randn(tokens, 256, device=device).to(dtype),
        ids,
        torch.rand(tokens, 3, device=device),
    )


def bits(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("group_size", [128, 0])
def test_quantize_is_torchs_rounding(router, device, group_size):
    states = batch(device)[0]
    rows, scales = router.quantize(states, group_size=group_size)
    groups = states.cpu().float().view(7, -1, group_size or 256)
    expected = groups.abs().amax(2, keepdim=True) / 448
    assert torch.equal(scales.cpu(), expected[..., 0])
    assert torch.equal(
        bits(rows).cpu(), bits((groups / expected).to(torch.float8_e4m3fn)).flatten(1)
    )
    assert (rows.dtype, rows.device) == (torch.float8_e4m3fn, states.device)


def test_numpy_arrays_go_through_both_ends(router):
    states, ids, weights = (each.numpy() for each in batch("cpu", dtype=torch.float32))
    rows, scales = router.quantize(states)
    assert rows.dtype == ml_dtypes.float8_e4m3fn
    fused = router.permute(states, ids, num_experts=6, block_size=4, group_size=128)
    apart = router.permute(rows, ids, scales=scales, num_experts=6, block_size=4)
    assert [each.tobytes() for each in fused] == [each.tobytes() for each in apart]
    wide = fused.rows.astype(np.float32) * fused.scales.repeat(128, 1)
    sums = router.combine(wide, weights, fused.row_of_route, shared=states, scale=2)
    expected = states * (1 + 2 * (weights * (ids >= 0)).sum(1, keepdims=True))
    np.testing.assert_allclose(sums, expected, rtol=0.07, atol=1e-3)


@pytest.mark.parametrize("tokens", [0, 7])
def test_rows_in_order_need_no_table(router, device, tokens):
    rows = torch.randint(-9, 9, (tokens, 3, 5), device=device).half()
    assert torch.equal(router.combine(rows), rows.sum(1))
    assert torch.equal(ops.combine(rows), rows.sum(1))


def test_bad_arguments_are_named():
    router, (states, ids, weights) = moeroute.local(), batch("cpu")
    for call, message in [
        (
            lambda: router.combine(states),
            r"rows must be \[tokens, topk, hidden\] .*, got \[7, 256\]",
        ),
        (
            lambda: router.combine(states.view(7, 2, 128), weights),
            r"topk must be the column count .* \(3\), got 2",
        ),
        (lambda: router.combine([1.0]), "rows must be an array"),
        (lambda: router.quantize(states, group_size=100), r"hidden size \(256\), got 100"),
        (lambda: router.permute(states, ids, num_experts=6, block_size=4, group_size=-1), "got -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("stage", [{"group_size": 128}, {"permute": True, "block_size": 4}])
def test_a_lane_refuses_these_stages(server, stage):
    with moeroute.connect(server.unix) as router:
        config = moeroute.RouterConfig(num_experts=4, topk=2)
        plan = router.plan(config, gate_weight=torch.ones(4, 256), **stage)
        with pytest.raises(ValueError, match=f"{next(iter(stage))} must .* in a lane's plans"):
            router.lane([plan], max_tokens=4)


def test_the_ops_give_a_routers_bits_and_compile(device):
    states, ids, weights = batch(device)

    def both_ends(way):
        permuted = way.permute(states, ids, num_experts=6, block_size=4)
        quantized = way.permute(
            states, ids, num_experts=6, block_size=3, group_size=64, transposed_scales=True
        )
        sums = way.combine(permuted[0], weights, permuted[2], states, scale=2.5)
        return *way.quantize(states, group_size=0, power_of_two=True), *quantized, sums

    compiled = torch.compile(lambda: both_ends(ops), fullgraph=True, backend="aot_eager")
    for ours, expected in zip(compiled(), both_ends(moeroute.local()), strict=True):
        assert torch.equal(bits(ours), bits(expected))
    for op, given, named in [
        (ops.quantize, (states,), {"transposed_scales": True}),
        (ops.permute, (states, ids), {"num_experts": 6, "block_size": 3, "group_size": 64}),
        (ops.permute, (None, ids), {"num_experts": 6, "block_size": 3}),
        (ops.combine, (states, weights, ids), {}),
    ]:
        torch.library.opcheck(op, given, named, test_utils="test_faketensor")


def test_gradients_pass_through_both_ends(device):
    states, ids, weights = batch(device, dtype=torch.float32)
    leaves = [each.requires_grad_() for each in (states, weights, torch.randn_like(states))]
    rows, _, table, *_ = ops.permute(states, ids, num_experts=6, block_size=4)
    ours = ops.combine(rows.sin(), weights, table, leaves[2], scale=2.5)
    expected = 2.5 * states.sin() * (weights * (ids >= 0)).sum(1, keepdim=True) + leaves[2]
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), leaves) for each in (ours, expected)),
        rtol=1e-4,
        atol=1e-4,
    )
