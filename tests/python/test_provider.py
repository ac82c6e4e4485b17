"""vLLM's kernels behind a router, against vLLM's own operators."""

import importlib.util

import pytest
import torch

import moeroute

GROUPS = {"num_expert_group": 8, "topk_group": 4, "topk": 8}
HAS_VLLM = importlib.util.find_spec("vllm") is not None


def test_native_is_the_default_and_others_must_be_at_hand():
    assert moeroute.providers() == (["native", "vllm"] if HAS_VLLM else ["native"])
    with pytest.raises(ValueError, match=r"provider must be one at hand \(native.*\), got 'x'"):
        moeroute.local(provider="x")


@pytest.fixture
def vllm(gpu):
    if not HAS_VLLM:
        pytest.skip("needs vLLM")
    with torch.device("cuda"):
        yield moeroute.local(provider="vllm")


def tied_logits(dtype):
    return (torch.randn(33, 256) * 4).round().to(dtype) / 4


def takes(operator, argument):
    return argument in str(getattr(torch.ops._moe_C, operator).default._schema)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_topk(vllm, dtype):
    logits, bias = tied_logits(dtype), torch.randn(256).round().to(dtype) / 8
    expected = torch.ops._moe_C.grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1)
    options = {
        "scoring_func": "sigmoid",
        "renormalize": True,
        "routed_scaling_factor": 2.5,
        **GROUPS,
    }
    assert all(map(torch.equal, vllm.grouped_topk(logits, bias, **options), expected))
    out = (torch.empty(33, 8), torch.empty(33, 8, dtype=torch.int64))
    vllm.grouped_topk(logits.T.contiguous().T, bias, out=out, **options)
    assert all(map(torch.equal, out, expected))


def test_topk_sigmoid_in_a_graph(vllm):
    logits, bias = tied_logits(torch.bfloat16), torch.zeros(256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = vllm.topk_sigmoid(logits, bias, topk=8, renormalize=True)
    logits.copy_(tied_logits(torch.bfloat16))
    graph.replay()
    expected = [torch.empty_like(tensor) for tensor in actual]
    rest = [
        value
        for name, value in (("routed_scaling_factor", 1.0), ("is_padding", None))
        if takes("topk_sigmoid", name)
    ]
    torch.ops._moe_C.topk_sigmoid(*expected, logits, True, bias, *rest)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("tokens", [1, 300])
def test_alignment(vllm, tokens):
    ids = torch.randint(0, 256, (tokens, 8), dtype=torch.int32)
    actual = vllm.align_block_size(ids, num_experts=256, block_size=64)
    expected = [torch.empty_like(tensor) for tensor in actual]
    torch.ops._moe_C.moe_align_block_size(ids, 256, 64, *expected, None)
    used = int(expected[2])
    assert int(actual[2]) == used
    assert torch.equal(actual[1][: used // 64], expected[1][: used // 64])
    # vLLM's order within an expert varies from run to run.
    assert torch.equal(*(each[0][:used].view(-1, 64).sort().values for each in (actual, expected)))


def test_an_empty_batch_does_not_reach_vllm(vllm):
    assert vllm.grouped_topk(torch.empty(0, 256), torch.zeros(256), **GROUPS).ids.shape == (0, 8)
    ids = vllm.topk_sigmoid(torch.empty(0, 256), topk=8).ids
    assert (
        vllm.align_block_size(ids, num_experts=256, block_size=64).num_tokens_post_pad.item() == 0
    )


def test_what_the_release_cannot_do_is_refused_by_name(vllm):
    logits, bias, mask = torch.zeros(2, 256), torch.zeros(256), torch.ones(2, dtype=torch.bool)
    for message, call in {
        "bias must be a tensor": lambda: vllm.grouped_topk(logits, **GROUPS),
        "scoring_func must be": lambda: vllm.grouped_topk(
            logits, bias, scoring_func="softmax", **GROUPS
        ),
        "live_rows must be None": lambda: vllm.topk_sigmoid(
            logits, topk=1, live_rows=mask[:1].int()
        ),
        "gating_output must be a CUDA tensor": lambda: vllm.topk_sigmoid(logits.cpu(), topk=1),
        "topk must be between": lambda: vllm.topk_sigmoid(logits, topk=300),
        "the operator must be": lambda: vllm.topk_softmax(logits, topk=1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    if takes("topk_sigmoid", "is_padding"):
        assert vllm.topk_sigmoid(logits, None, mask, topk=1).ids.tolist() == [[-1], [-1]]
    else:
        with pytest.raises(ValueError, match="is_padding must be None with this vLLM"):
            vllm.topk_sigmoid(logits, None, mask, topk=1)
