"""What vLLM's Triton experts need in order to run without a GPU, in Triton's interpreter."""

import torch
from vllm.model_executor.layers.fused_moe import fused_moe, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend


def silu_and_mul(output, given):
    gate, up = given.chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def moe_sum(given, output, ids=None, expert_map=None):
    if ids is not None:
        given = given.where(((ids >= 0) & (expert_map[ids] >= 0))[..., None], 0)
    output.copy_(given.sum(1))


def topk_softmax(weights, ids, _, logits, renormalize, *__):
    best, chosen = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(best / best.sum(1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def moe_align_block_size(ids, experts, block, routes, owners, total, expert_map=None, scatter=None):
    ids = ids.flatten()
    if expert_map is not None:
        ids = expert_map[ids].where(ids >= 0, -1)
    routes.fill_(len(ids))
    owners.fill_(-1)
    at = 0
    for expert in range(experts):
        own = (ids == expert).nonzero().flatten()
        blocks = -(-len(own) // block)
        routes[at * block :][: len(own)] = own
        owners[at : at + blocks] = expert
        at += blocks
    total.fill_(at * block)


def multiply(
    rows, matrices, output, _, __, weights, routes, owners, total, weighs, topk, tuning, **___
):
    """As Triton's kernel, a block of the alignment at a time."""
    output, size = output.flatten(0, 1), tuning["BLOCK_SIZE_M"]
    blocks = (
        torch.arange(len(owners))[:, None]
        if routes is None
        else routes[: int(total)].view(-1, size)
    )
    for block, owner in zip(blocks, owners, strict=False):
        block = block[block < len(output)].long()
        products = rows[block // topk] @ matrices[owner].T
        output[block] = products * weights.flatten()[block, None] if weighs else products


def install(patch):
    for namespace, kernel in (
        (torch.ops._C, silu_and_mul),
        (torch.ops._moe_C, moe_sum),
        (torch.ops._moe_C, topk_softmax),
        (torch.ops._moe_C, moe_align_block_size),
    ):
        patch.setattr(namespace, kernel.__name__, kernel, raising=False)
    patch.setattr(fused_moe, "get_moe_configs", lambda *_, **__: None)  # They go by GPU.
    patch.setattr(
        unquantized_fused_moe_method,
        "select_unquantized_moe_backend",
        lambda moe_config: (UnquantizedMoeBackend.TRITON, TritonExperts),
    )
