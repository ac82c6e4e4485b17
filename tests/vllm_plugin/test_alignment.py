"""vLLM's real Triton experts, on our alignment. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch
from vllm import _custom_ops
from vllm.distributed.eplb.eplb_state import EplbLayerState
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import fused_moe, override_config
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.linear import ReplicatedLinear

from moeroute import ops, vllm_plugin

# With 16 experts and 2 a token, vLLM skips the alignment at up to 2 tokens.
SHAPE = {"num_experts": 16, "top_k": 2, "params_dtype": torch.float16, "plain": False}
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
APART, TOGETHER = ["gate+topk", "_align_into"], ["gate+topk+align"]


class Pair:
    """A served layer, and a stock one with the same weights."""

    def __init__(self, model, calls, **options):
        self.model, self.calls = model, calls
        gate = ReplicatedLinear(128, 16, bias=False, params_dtype=torch.float16)
        options = {**SHAPE, **(options or GROUPS), "gate": gate}
        self.layers = self.ours, self.stock = model.layer(**options), model.stock_layer(**options)
        # Sums of these are exact, so that both gates choose the same experts.
        gate.weight.data.copy_(torch.randint(-40, 41, (16, 128)) / 512)

    def step(self, tokens, rows=slice(None)):
        """Compares the two, and gives the calls that it took."""
        self.calls.clear()
        hidden = torch.randint(-1, 2, (tokens, 128)).half()
        output, expected = (self.model.call(each, hidden, hidden)[rows] for each in self.layers)
        assert expected.abs().max() > 0.02
        torch.testing.assert_close(output, expected, rtol=0.01, atol=0.001)
        return list(self.calls)


def map_and_record(topk_ids, expert_load_view, logical_to_physical_map, *_, **__):
    ids = logical_to_physical_map[topk_ids.long(), 0]
    expert_load_view += ids[:7].flatten().bincount(minlength=16)
    return ids.int()


def blocks_of(size):
    sizes = {"BLOCK_SIZE_M": size, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
    return override_config(sizes)


@pytest.fixture
def pair(model, calls):
    return Pair(model("local"), calls)


def test_a_batch_size_that_has_run_takes_one_call(pair, monkeypatch):
    aligned, align = [], _custom_ops.moe_align_block_size
    monkeypatch.setattr(
        _custom_ops, "moe_align_block_size", lambda *given: aligned.append(1) or align(*given)
    )
    assert [pair.step(tokens) for tokens in (5, 5, 70, 5, 70)] == [
        APART,
        TOGETHER,
        APART,
        TOGETHER,
        TOGETHER,
    ]
    assert len(aligned) == 5  # The stock layer's.
    assert vllm_plugin.report()[pair.ours.layer_name] == {
        "taken": ["gate", "topk", "alignment", "combine"],
        "left": {},
    }


def test_there_is_no_alignment_where_vllm_skips_it(pair):
    assert [pair.step(tokens) for tokens in (3, 2, 2, 1, 1)] == [APART] + [["gate+topk"]] * 4
    assert "alignment" in vllm_plugin.report()[pair.ours.layer_name]["taken"]


def test_the_count_of_a_skipped_alignment_is_filled_once_for_each_block_size(pair, monkeypatch):
    filled, full = [], torch.full
    monkeypatch.setattr(
        torch, "full", lambda *given, **named: filled.append(given[1]) or full(*given, **named)
    )
    for size in (64, 128, 64, 128):
        with blocks_of(size):
            pair.step(2)
    assert filled == [256, 256, 512, 512, 256, 512]  # The stock layer fills it at every step.


def test_it_is_not_used_for_another_block_size(pair):
    with blocks_of(16):
        assert [pair.step(9), pair.step(9)] == [APART, TOGETHER]
    with blocks_of(32):
        assert [pair.step(9), pair.step(9)] == [[*TOGETHER, "_align_into"], TOGETHER]


def test_it_is_not_used_for_another_expert_map(pair):
    def place(experts):
        for layer in pair.layers:
            layer.routed_experts._expert_map = experts

    half = torch.arange(16, dtype=torch.int32).flip(0).where(torch.arange(16) % 2 == 0, -1)
    assert [pair.step(9), pair.step(9)] == [APART, TOGETHER]
    for experts in (half, half.roll(1), None):
        place(experts)
        assert [pair.step(9), pair.step(9)] == [[*TOGETHER, "_align_into"], TOGETHER]
    place(half)
    pair.step(9)
    half.copy_(half.roll(3))
    assert pair.step(9) == TOGETHER


def test_it_is_not_used_for_ids_that_were_changed_in_place(pair):
    assert [pair.step(9), pair.step(9)] == [APART, TOGETHER]
    for layer in pair.layers:
        layer.router.set_capture_fn(lambda ids: ids.copy_(15 - ids))
    assert [pair.step(9), pair.step(9)] == [[*TOGETHER, "_align_into"], APART]


def test_the_placement_is_in_the_one_call_unless_logical_ids_are_captured(pair, monkeypatch):
    for layer in pair.layers:
        state = layer.router.eplb_state = EplbLayerState()
        state.expert_load_view = torch.zeros(16, dtype=torch.int32)
        state.logical_to_physical_map = torch.arange(16).flip(0)[:, None]
        state.logical_replica_count = torch.ones(16, dtype=torch.int64)
        state.should_record_tensor = torch.tensor(True)
        state.num_unpadded_tokens_tensors = [torch.tensor(7)]
        if not torch.cuda.is_available():  # vLLM maps only on a GPU.
            monkeypatch.setattr(base_router, "eplb_map_to_physical_and_record", map_and_record)
    mapped = ["gate+topk+map", "_align_into"]
    assert [pair.step(9), pair.step(9)] == [mapped, ["gate+topk+map+align"]]
    ours, theirs = (each.router.eplb_state.expert_load_view for each in pair.layers)
    assert ours.sum() == 2 * 7 * 2
    assert torch.equal(ours, theirs)
    pair.ours.router.set_capture_fn(lambda ids: None)
    assert [pair.step(9), pair.step(9)][1] == APART


def test_ids_come_in_the_dtype_that_the_exchange_wants(pair, monkeypatch):
    seen = []
    method = type(pair.ours.routed_experts.quant_method)
    monkeypatch.setattr(method, "topk_indices_dtype", torch.int64)
    pair.ours.router.set_capture_fn(lambda ids: seen.append(ids.dtype))
    assert [pair.step(9), pair.step(9)] == [APART, TOGETHER]
    assert seen == [torch.int64] * 2


def test_other_ranks_tokens_are_aligned_after_the_exchange(pair, monkeypatch):
    for layer in pair.layers:
        exchange = layer.routed_experts.quant_method.moe_kernel.prepare_finalize

        def prepare(hidden, weights, ids, *others, **options):
            return hidden.flip(0), None, None, ids.flip(0), weights.flip(0)

        monkeypatch.setattr(exchange, "prepare", prepare)
    assert [pair.step(9), pair.step(9)] == [APART, APART]


def test_each_chunk_of_a_batch_is_aligned_by_itself(pair, monkeypatch):
    for layer in pair.layers:

        def in_chunks(x, topk_weights, topk_ids, whole=layer.routed_experts.forward_modular, **_):
            chunks = zip(x.split(5), topk_weights.split(5), topk_ids.split(5), strict=True)
            return torch.cat([whole(*chunk) for chunk in chunks])

        monkeypatch.setattr(layer.routed_experts, "forward_modular", in_chunks)
    assert [pair.step(9), pair.step(9)] == [[*APART, "_align_into"]] * 2


def test_padding_is_left_out(pair, monkeypatch):
    def pad(layer, given):
        get_forward_context().is_padding = torch.arange(9) >= 6

    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    for layer in pair.layers:
        layer.register_forward_pre_hook(pad)
    masks = getattr(pair.ours.router, "masks_padding", False)  # Else the experts copy the ids.
    assert [pair.step(9, slice(6)) for _ in range(2)] == [APART, TOGETHER if masks else APART]


def test_a_router_that_is_left_still_gets_our_alignment(model, calls):
    def route(gating_output, **_):
        weights, ids = gating_output.float().softmax(-1).topk(2)
        return weights, ids.int()

    pair = Pair(model("local"), calls, custom_routing_function=route)
    assert pair.step(9) == ["_align_into"]
    assert vllm_plugin.report()[pair.ours.layer_name]["taken"] == ["alignment", "combine"]


def test_other_experts_are_reported_and_nothing_is_aligned_for_them(model, calls):
    local = model("local")
    layer = local.layer(plain=True)
    for _ in range(2):
        local.run(layer, torch.randn(40, 64))
    assert calls == ["topk"] * 2
    assert vllm_plugin.report()[layer.layer_name]["left"]["alignment"] == (
        "its experts (PlainMethod) have one of their own"
    )


def test_shadow_mode_compares_the_alignment_and_the_sum(model, calls, monkeypatch):
    pair = Pair(model("shadow"), calls)
    pair.step(9)
    monkeypatch.setattr(ops, "_combine_into", lambda *given, **_: given[-1].fill_(1))
    align = ops._align_into
    monkeypatch.setattr(ops, "_align_into", lambda ids, **named: align(15 - ids, **named))
    pair.step(9)  # Which still gives vLLM's output.
    report = vllm_plugin.report()[pair.ours.layer_name]
    assert report["compared"] == ["gate", "topk", "alignment", "combine"]
    assert report["calls"] == {
        each: {"equal": 1, "different": 1} for each in ("alignment", "combine")
    }


@pytest.mark.parametrize(
    ("left", "expected"),
    [("gate", ["topk+align"]), ("layout, combine", ["gate+topk"]), ("topk", ["_align_into"])],
)
def test_a_stage_can_be_left(model, calls, monkeypatch, left, expected):
    monkeypatch.setenv("MOEROUTE_LEAVE", left)
    pair = Pair(model("1"), calls)
    assert [pair.step(9), pair.step(9)][1] == expected
    reasons = vllm_plugin.report()[pair.ours.layer_name]["left"]
    for stage in left.replace("layout", "alignment").split(", "):
        assert reasons[stage] == "MOEROUTE_LEAVE names it"


def test_a_step_that_fails_leaves_other_callers_to_vllm(pair, calls):
    pair.ours.router.set_capture_fn(lambda ids: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.step(9)
    calls.clear()
    ids = torch.tensor([[0, 1], [1, 2]], dtype=torch.int32)
    assert fused_moe.moe_align_block_size(ids, 4, 16)[2].item() == 12
    assert calls == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and this machine has none")
@pytest.mark.parametrize(("tokens", "expected"), [(1, ["gate+topk"]), (16, TOGETHER)])
def test_a_graph_has_one_call_and_follows_a_reload(pair, calls, tokens, expected):
    hidden = torch.randn(tokens, 128).half()
    pair.model.call(pair.ours, hidden, hidden)
    calls.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = pair.model.call(pair.ours, hidden, hidden)
    assert calls == expected
    hidden.normal_()
    pair.ours.gate.weight.data.normal_(std=0.1)
    graph.replay()
    assert torch.equal(replayed, pair.model.call(pair.ours, hidden, hidden))
