"""quantize, permute and combine, against vLLM's own kernels."""

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import deep_gemm_utils
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from moeroute import ops
from moeroute._api.results import Permuted
from moeroute._engine import likeness

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU, and this machine has none"
)


@pytest.fixture(params=[1, 37, 2000])
def states(request, model):
    sizes = torch.logspace(-14, 3, request.param)[:, None].flip(0)
    return (torch.randn(request.param, 2048) * sizes).bfloat16()


@pytest.mark.parametrize(("group_size", "power_of_two"), [(128, False), (128, True), (0, False)])
def test_quantize_gives_vllms_bits_but_for_ties(states, group_size, power_of_two):
    if group_size:
        rows, scales = per_token_group_quant_fp8(states, group_size, use_ue8m0=power_of_two)
    else:
        rows, scales = _custom_ops.scaled_fp8_quant(states, use_per_token_if_dynamic=True)
    ours = ops.quantize(states, group_size=group_size, power_of_two=power_of_two)
    assert torch.equal(ours[1], scales)
    # vLLM 0.36.0 multiplies by a group's reciprocal, which can move a quotient across a tie.
    quotients = states.double() / scales.double().repeat_interleave(group_size or 2048, 1)
    differs = ours[0].view(torch.uint8) != rows.view(torch.uint8)
    halfway = (ours[0].double() + rows.double()) / 2
    torch.testing.assert_close(quotients[differs], halfway[differs], rtol=3e-7, atol=0)


def test_permute_and_combine_give_vllms_rows_and_sums(states, monkeypatch):
    monkeypatch.setattr(
        deep_gemm_utils, "get_mk_alignment_for_contiguous_layout", lambda: [128, 128]
    )
    weights, ids = torch.rand(len(states), 64).topk(8)
    rows, scales, experts, table, size = deep_gemm_utils.deepgemm_moe_permute(
        *per_token_group_quant_fp8(states, 128, use_ue8m0=False), ids, 64, None, None
    )
    ours = Permuted(
        *ops.permute(
            states, ids, num_experts=64, block_size=size, group_size=128, transposed_scales=True
        )
    )
    assert torch.equal(ours.expert_of_row, experts)
    assert likeness.permuted(ours, Permuted(rows, scales.T, table, experts, None))
    products, expected = torch.randn(rows.shape).bfloat16(), torch.empty_like(states)
    deep_gemm_utils.deepgemm_unpermute_and_reduce(products, ids, weights, table, None, expected)
    torch.testing.assert_close(ops.combine(products, weights, table), expected)
    _custom_ops.moe_sum(products[table], expected)
    torch.testing.assert_close(ops.combine(products[table]), expected)
