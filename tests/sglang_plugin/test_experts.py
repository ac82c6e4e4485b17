"""What the experts call, with SGLang's Triton experts in Triton's interpreter."""

import functools

import pytest
import torch
from sglang.srt.layers.moe import fused_moe_triton, topk
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from test_blocks import HIDDEN, adopted, filled, qwen3, with_shared_expert

from moeroute import ops
from moeroute._engine import running
from moeroute._engine.layer import Layer, report
from moeroute.sglang_plugin import blocks, experts, hooks, marlin

EVERY_STAGE = ["gate", "topk", "alignment", "combine"]
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="needs a machine with no GPU; test_back_ends.py is for one"
)


@pytest.fixture(autouse=True)
def _wrapped(monkeypatch):
    hooks.wrap_experts("cpu")
    # The op around it has a kernel only for GPUs.
    monkeypatch.setattr(
        fused_moe, "inplace_fused_experts", fused_moe.inplace_fused_experts.__wrapped__
    )
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    monkeypatch.setattr(
        fused_moe, "try_get_optimal_moe_config", lambda *_, **__: (tiles, (None, None))
    )


def with_triton(block):
    method = block.experts.quant_method
    method.apply = method.forward_cuda
    return block


def distance(ours, theirs):
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()


def test_one_call_makes_the_routes_and_their_alignment(monkeypatch):
    block, states = filled(qwen3()).half(), torch.randn(5, HIDDEN).half()
    expected = block(states.clone())
    assert distance(with_triton(adopted(block))(states.clone()), expected) < 0.005
    assert report()["mlp"] == {"taken": EVERY_STAGE, "left": {}}
    monkeypatch.delattr(ops, "_align_into")
    assert distance(block(states.clone()), expected) < 0.005


def test_a_fused_shared_expert_is_aligned_and_summed_with_the_others(monkeypatch):
    block, states = with_shared_expert().half(), torch.randn(5, HIDDEN).half()
    expected = 2.5 * block(states.clone())  # A CPU's block scales the sum, as Triton's experts do.
    with_triton(adopted(block))(states.clone())
    monkeypatch.delattr(ops, "_align_into")
    assert distance(block(states.clone()), expected) < 0.005


def alignment_in(block, **named):
    """Gives what its experts would get, in place of SGLang's alignment, which needs a GPU."""

    def align(dispatch_output):
        ids = dispatch_output.topk_output.topk_ids
        found.append(experts.align(*running.now(), lambda: "SGLang's", ids, 16, 16, **named))
        return StandardCombineInput(dispatch_output.hidden_states)

    found = []
    block.experts.run_moe_core = align
    adopted(block)
    return lambda: (block(torch.randn(9, HIDDEN)), found.pop())[1]


def padding():
    return forward_context(ForwardContext(None, lambda: torch.tensor(2, dtype=torch.int32)))


def test_sglang_aligns_a_step_with_padding_since_its_experts_zero_those_rows():
    step = alignment_in(filled(qwen3()))
    assert step() != "SGLang's"
    with padding():
        assert step() == "SGLang's"
    assert "SGLang zeroes their rows" in report()["mlp"]["left"]["alignment"]


def test_padding_voids_the_alignment_that_came_with_the_routes():
    step = alignment_in(filled(qwen3()), ignore_invalid_expert=True)
    assert (step().sorted_token_ids < 36).sum() == 36
    with padding():
        assert (step().sorted_token_ids < 36).sum() == 8


def test_the_padding_of_data_parallel_attention_voids_it_too(monkeypatch):
    def post_process(topk_ids, topk_weights, *_, **__):
        topk_ids.numpy()[1:] = -1  # As a kernel does, unseen by torch.
        return topk_ids, topk_weights, None

    step = alignment_in(filled(qwen3()), ignore_invalid_expert=True)
    step()
    monkeypatch.setattr(
        topk,
        "_post_process_topk_ids",
        lambda **named: blocks.post_process(
            post_process, **named | {"dp_real_rows": torch.ones(1)}
        ),
    )
    assert (step().sorted_token_ids < 36).sum() == 4


def test_an_alignment_is_as_long_as_tritons_buffers():
    step = alignment_in(filled(qwen3()))
    for _ in range(2):  # The second comes with the routes.
        order, owners, _ = step()
        assert (len(order), len(owners)) == (36 + 17 * 15, 19)


def test_an_unknown_block_may_change_its_ids_so_sglang_aligns_them():
    block = filled(qwen3())
    block.__class__ = type("Other", (type(block),), {})
    assert alignment_in(block)() == "SGLang's"


def test_padded_expert_ids_are_sglangs():
    assert alignment_in(filled(qwen3()), pad_expert_ids=True)() == "SGLang's"


def test_a_reason_that_comes_and_goes_is_logged_once(caplog):
    step = alignment_in(filled(qwen3()))
    for _ in range(2):
        step()
        with padding():
            step()
    assert caplog.text.count("SGLang zeroes their rows") == 1


def test_marlin_gets_no_second_count_and_no_logits():
    layer, step = None, None
    product = functools.partial(dict, has_inactive_prefix_count=True)
    for words in (1, 2):
        given = marlin.product(layer, step, product, *[None] * 12, torch.zeros(words))
        assert given == {"has_inactive_prefix_count": words == 2}
    logits = adopted(qwen3()).gate(torch.randn(3, HIDDEN))[0]
    stock = functools.partial(lambda gating_output: gating_output.shape)
    assert marlin.experts(layer, step, stock, gating_output=logits) == (3, 0)
    assert logits.pending()


def test_experts_that_go_past_the_plugin_are_named(caplog):
    block, states = adopted(filled(qwen3())), torch.randn(3, HIDDEN)
    for _ in range(2):
        block.topk(states, block.gate(states)[0])
    assert "have one of their own" in caplog.text
    assert Layer.by_name["mlp"].report()["taken"] == ["gate", "topk"]


def test_a_release_whose_experts_differ_keeps_them(monkeypatch, caplog):
    monkeypatch.setattr(fused_moe_triton, "moe_align_block_size", lambda ids: None)
    hooks.wrap_experts.__wrapped__("cpu")
    assert "takes only the gate and top-k in this SGLang" in caplog.text
    assert "moe_align_block_size must take" in caplog.text
