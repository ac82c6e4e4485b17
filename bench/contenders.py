"""Each library's calls for peers.py, on DeepSeek-V3's shape unless a comment says otherwise.

Top-k returns (weights, ids), alignment (sorted ids, experts, total), and the plan its counts first.
"""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import moeroute

EXPERTS, GROUPS, KEPT, TOPK, SCALE, BLOCK = 256, 8, 4, 8, 2.5, 64
PLAN_TOPK, RANKS = 6, 8  # DeepSeek-V4-Flash.
CONFIG = moeroute.RouterConfig(
    num_experts=EXPERTS,
    topk=TOPK,
    num_expert_group=GROUPS,
    topk_group=KEPT,
    scoring_func="sigmoid",
    renormalize=True,
    routed_scaling_factor=SCALE,
)

Outputs = tuple[Tensor, ...]
Calls = dict[str, Callable[[], Outputs]]


class Inputs:
    def __init__(self, tokens: int) -> None:
        self.logits = torch.randn(tokens, EXPERTS, dtype=torch.bfloat16)
        self.qwen_logits = torch.randn(tokens, 128, dtype=torch.bfloat16)
        self.bias = torch.randn(EXPERTS) / 10
        self.ids = moeroute.local().route(CONFIG, self.logits, self.bias).ids

    def topk_outputs(self, dtype: torch.dtype = torch.float32) -> Outputs:
        return (
            torch.empty_like(self.ids, dtype=dtype),
            torch.empty_like(self.ids),
            torch.empty_like(self.ids),
        )

    def align_outputs(self, buckets: int = EXPERTS) -> Outputs:
        capacity = self.ids.numel() + min(self.ids.numel(), buckets) * (BLOCK - 1)
        return tuple(self.ids.new_empty(size) for size in (capacity, -(-capacity // BLOCK), 1))


def in_place(call: Callable[..., object], outputs: Outputs) -> Callable[[], Outputs]:
    def run() -> Outputs:
        call(*outputs)
        return outputs

    return run


def ours(x: Inputs) -> Calls:
    router = moeroute.local()
    v4 = moeroute.RouterConfig(
        num_experts=EXPERTS, topk=PLAN_TOPK, scoring_func="sqrtsoftplus", renormalize=True
    )

    def route() -> Outputs:
        routes = router.route(CONFIG, x.logits, x.bias, block_size=BLOCK)
        return routes.sorted_token_ids, routes.experts_ids, routes.num_tokens_post_pad

    return {
        "grouped_topk": lambda: router.grouped_topk(
            x.logits,
            x.bias,
            num_expert_group=GROUPS,
            topk_group=KEPT,
            topk=TOPK,
            scoring_func="sigmoid",
            renormalize=True,
            routed_scaling_factor=SCALE,
        ),
        "topk_sigmoid": lambda: router.topk_sigmoid(x.logits, x.bias, topk=TOPK, renormalize=True),
        "topk_softmax": lambda: router.topk_softmax(x.qwen_logits, topk=TOPK, renormalize=True),
        "align_block_size": lambda: router.align_block_size(
            x.ids, num_experts=EXPERTS, block_size=BLOCK
        ),
        "route": route,
        "topk_and_plan": lambda: (
            router.route(v4, x.logits, x.bias, ep_size=RANKS, dispatch_plan=True).counts,
        ),
    }


def with_route(calls: Calls, align: Callable[[Tensor], Outputs], x: Inputs) -> Calls:
    return calls | {
        "align_block_size": lambda: align(x.ids),
        "route": lambda: align(calls["grouped_topk"]()[1]),
    }


def vllm(x: Inputs) -> Calls:
    # Only the kernels' library: importing vLLM needs much else.
    files = importlib.metadata.files("vllm") or []
    torch.ops.load_library(
        str(next(file for file in files if file.match("vllm/_moe_C*.so")).locate())
    )
    ops, flat, aligned = torch.ops._moe_C, x.topk_outputs(), x.align_outputs()

    def align(ids: Tensor) -> Outputs:
        ops.moe_align_block_size(ids, EXPERTS, BLOCK, *aligned, None)
        return aligned

    calls: Calls = {
        "grouped_topk": lambda: ops.grouped_topk(
            x.logits, GROUPS, KEPT, TOPK, True, SCALE, x.bias, 1
        ),
        "topk_sigmoid": in_place(
            lambda *out: ops.topk_sigmoid(*out, x.logits, True, x.bias, 1.0), flat
        ),
        "topk_softmax": in_place(
            lambda *out: ops.topk_softmax(*out, x.qwen_logits, True, None), flat
        ),
    }
    return with_route(calls, align, x)


def sglang(x: Inputs) -> Calls:
    gate = importlib.import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate
    kernels = importlib.import_module("sglang.kernels.ops.moe.moe_align")
    aligned, sums = x.align_outputs(EXPERTS + 1), x.ids.new_empty(EXPERTS + 2)

    def align(ids: Tensor) -> Outputs:
        kernels.moe_align_block_size(ids, EXPERTS + 1, BLOCK, *aligned, sums, True)
        return aligned

    calls: Calls = {
        "grouped_topk": lambda: gate(
            x.logits,
            x.bias,
            TOPK,
            routed_scaling_factor=SCALE,
            apply_routed_scaling_factor_on_output=True,
            num_expert_group=GROUPS,
            topk_group=KEPT,
        ),
        "topk_sigmoid": lambda: gate(x.logits, x.bias, TOPK),
        "topk_softmax": lambda: gate(x.qwen_logits, None, TOPK, "softmax"),
    }
    return with_route(calls, align, x)


def flashinfer(x: Inputs) -> Calls:
    topk = importlib.import_module("flashinfer.fused_moe").fused_topk_deepseek
    out = x.topk_outputs(torch.bfloat16)[:2]
    return {
        "grouped_topk": in_place(
            lambda *out: topk(x.logits, x.bias, GROUPS, KEPT, TOPK, SCALE, *out), out
        )
    }


def best(scores: Tensor, keys: Tensor, topk: int, scale: float = 1) -> Outputs:
    ids = keys.topk(topk).indices
    weights = scores.gather(1, ids)
    return scale * weights / weights.sum(1, keepdim=True), ids


def torch_grouped(logits: Tensor, bias: Tensor) -> Outputs:
    scores = logits.float().sigmoid()
    keys = (scores + bias).view(len(logits), GROUPS, -1)
    group_scores = keys.topk(2).values.sum(2)
    dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(
        1, group_scores.topk(KEPT).indices, False
    )
    return best(scores, keys.masked_fill(dropped[..., None], -torch.inf).flatten(1), TOPK, SCALE)


def torch_sigmoid(logits: Tensor, bias: Tensor) -> Outputs:
    scores = logits.float().sigmoid()
    return best(scores, scores + bias, TOPK)


def torch_softmax(logits: Tensor) -> Outputs:
    scores = logits.float().softmax(1)
    return best(scores, scores, TOPK)


def torch_plan(logits: Tensor, bias: Tensor) -> Outputs:
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    weights, ids = best(scores, scores + bias, PLAN_TOPK)
    order = ids.flatten().argsort(stable=True)
    counts = ids.new_zeros(EXPERTS).scatter_add(0, ids.flatten(), torch.ones_like(order))
    per_rank = counts.view(RANKS, -1).sum(1)
    return (
        counts,
        per_rank,
        per_rank.cumsum(0) - per_rank,
        order // PLAN_TOPK,
        weights.flatten()[order],
    )


def pytorch(x: Inputs, prepare: Callable[[Any], Any] = lambda function: function) -> Calls:
    grouped, sigmoid, softmax, plan = map(
        prepare, (torch_grouped, torch_sigmoid, torch_softmax, torch_plan)
    )
    return {
        "grouped_topk": lambda: grouped(x.logits, x.bias),
        "topk_sigmoid": lambda: sigmoid(x.logits, x.bias),
        "topk_softmax": lambda: softmax(x.qwen_logits),
        "topk_and_plan": lambda: plan(x.logits, x.bias),
    }


# By name: the package whose version to show, and its calls.
CONTENDERS: dict[str, tuple[str | None, Callable[[Inputs], Calls]]] = {
    "moeroute": (None, ours),
    "vLLM": ("vllm", vllm),
    "SGLang": ("sglang", sglang),
    "FlashInfer": ("flashinfer-python", flashinfer),
    "PyTorch": ("torch", pytorch),
    "torch.compile": ("torch", lambda x: pytorch(x, torch.compile)),
}
