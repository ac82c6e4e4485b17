"""The quantised back ends' calls, with plain torch in place of their matrix products."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe import deep_gemm_utils, utils
from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.utils import deep_gemm

import moeroute
from moeroute import vllm_plugin
from moeroute._engine.ragged import Ragged
from moeroute.vllm_plugin import back_ends

EXPERTS, BLOCK = 16, 128


class DeepGemm:
    """Expert e multiplies by e + 1."""

    def __init__(self, expert_map):
        self.expert_map, self.skips_permuting = expert_map, False
        self.local = EXPERTS if expert_map is None else int(expert_map.max()) + 1
        self.workspace = torch.empty(4096, 128, dtype=torch.float8_e4m3fn)

    def __call__(self, layer, x, topk_weights, topk_ids, **_):
        states, scales = utils._fp8_quantize(x, None, False, [128, 128])
        if self.skips_permuting:
            return x
        count, _ = deep_gemm_utils.compute_aligned_M_and_alignment(
            *topk_ids.shape, self.local, BLOCK, None
        )
        rows, scales, experts, table, _ = deep_gemm_moe.deepgemm_moe_permute(
            states, scales, topk_ids, self.local, self.expert_map, None, self.workspace[:count]
        )
        products = rows.float() * scales * (experts[:, None] + 1)
        output = torch.empty_like(x)
        deep_gemm_moe.deepgemm_unpermute_and_reduce(
            products, topk_ids, topk_weights, table, self.expert_map, output
        )
        return output

    def expected(self, hidden, gate):
        config = moeroute.RouterConfig(
            num_experts=EXPERTS, topk=2, scoring_func="softmax", renormalize=True
        )
        routes = moeroute.local().route(config, hidden_states=hidden, gate_weight=gate.weight.data)
        ids = routes.ids if self.expert_map is None else self.expert_map[routes.ids]
        rows, scales = moeroute.local().quantize(hidden, power_of_two=True)
        return rows.float() * scales * (routes.weights * (ids + 1)).sum(1, keepdim=True)


@pytest.fixture
def build(model, monkeypatch):
    for module in (deep_gemm, deep_gemm_utils):
        monkeypatch.setattr(
            module, "get_mk_alignment_for_contiguous_layout", lambda: [BLOCK, BLOCK]
        )
    monkeypatch.setattr(deep_gemm, "is_deep_gemm_e8m0_used", lambda: True)
    monkeypatch.setattr(
        back_ends.current_platform, "is_device_capability", lambda _: True, raising=False
    )

    def layer_with(experts):
        local, gate = (
            model("local"),
            ReplicatedLinear(128, EXPERTS, bias=False, params_dtype=torch.float32),
        )
        layer = local.layer(
            gate=gate, num_experts=EXPERTS, top_k=2, params_dtype=torch.float32, plain=True
        )
        gate.weight.data.normal_(std=0.1)
        layer.routed_experts.quant_method.apply = experts

        def step(tokens):
            hidden = torch.randn(tokens, 128)
            torch.testing.assert_close(
                local.call(layer, hidden, hidden), experts.expected(hidden, gate)
            )

        return layer, step

    return layer_with


@pytest.mark.parametrize("parallel", [False, True])
def test_deepgemm_gets_its_rows_from_the_one_call(build, calls, parallel):
    expert_map = (torch.arange(EXPERTS, dtype=torch.int32) - 10).clamp_min(-1) if parallel else None
    layer, step = build(DeepGemm(expert_map))
    for tokens in (9, 9, 3, 9):
        step(tokens)
    apart, together = ["gate+topk", "quantize"], ["gate+topk+align+quantize"]
    assert calls == apart + together + apart + together
    assert vllm_plugin.report()[layer.layer_name] == {
        "taken": ["gate", "topk", "quantize", "alignment", "combine"],
        "left": {},
    }


def test_rows_that_were_permuted_for_another_map_are_made_again(build):
    experts = DeepGemm(torch.arange(EXPERTS, dtype=torch.int32))
    _, step = build(experts)
    step(9)
    experts.expert_map = experts.expert_map.flip(0)
    step(9)


def test_experts_that_change_their_way_never_compute_on_blank_rows_in_silence(build):
    experts = DeepGemm(None)
    _, step = build(experts)
    step(9)
    experts.skips_permuting = True
    with pytest.raises(RuntimeError, match="must permute their rows"):
        step(9)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 128), (5, 32), (300, 32), (700, 300)])
def test_the_ragged_tables_are_triton_kernels_own(model, tokens, experts):
    pytest.importorskip(back_ends.TRITON_KERNELS)
    routing = pytest.importorskip("triton_kernels.routing", reason="needs triton_kernels 3.5.1")
    ids = (torch.rand(tokens, experts) + torch.arange(experts) / 200).topk(4).indices.int()
    weights = torch.rand(tokens, 4)
    ours = Ragged.of(
        moeroute.local().permute(None, ids, num_experts=experts, block_size=1), weights
    )
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=experts).int()
    theirs = routing.compute_expt_data_torch(counts, experts, ids.numel())
    expected = (
        order.argsort().int(),
        order.int(),
        weights.flatten()[order],
        counts,
        theirs.token_offs_raw,
        theirs.token_offs_pad,
    )
    torch.testing.assert_close(tuple(ours[:6]), expected, rtol=0, atol=0)
    for size, tiles in theirs.block_pid_map.items():
        assert torch.equal(ours.tiles[size][: len(tiles)], tiles)
