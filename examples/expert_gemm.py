"""A MoE layer whose routing is done by a server in another process.

    moeroute-server &
    python expert_gemm.py [ADDRESS]

CUDA tensors reach the server by IPC handle, with no copy. Without a GPU this runs on the CPU.
"""

import sys

import torch
from torch import Tensor

import moeroute

TOKENS, HIDDEN, EXPERTS, TOPK, BLOCK = 128, 64, 256, 8, 16
CONFIG = moeroute.RouterConfig(
    num_experts=EXPERTS,
    topk=TOPK,
    num_expert_group=8,
    topk_group=4,
    scoring_func="sigmoid",
    renormalize=True,
    routed_scaling_factor=2.5,
)


def grouped_layer(hidden: Tensor, experts: Tensor, routes: moeroute.Routes) -> Tensor:
    """One matrix product a block. Padding is the route after the last, and falls on a spare row."""
    blocks = routes.sorted_token_ids[: int(routes.num_tokens_post_pad)].view(-1, BLOCK)
    inputs = torch.nn.functional.pad(hidden, (0, 0, 0, 1))[blocks // TOPK]
    outputs = hidden.new_empty(len(hidden) * TOPK + 1, HIDDEN)
    outputs[blocks] = torch.bmm(inputs, experts[routes.experts_ids[: len(blocks)]])
    return torch.einsum("tkh,tk->th", outputs[:-1].view(-1, TOPK, HIDDEN), routes.weights)


def plain_layer(token: Tensor, experts: Tensor, logits: Tensor, bias: Tensor) -> Tensor:
    """DeepSeek-V3's layer for one token, with its own routing."""
    scores = logits.sigmoid()
    keys = (scores + bias).view(CONFIG.num_expert_group, -1)
    keys[keys.topk(2).values.sum(1).argsort()[: -CONFIG.topk_group]] = -torch.inf
    ids = keys.flatten().topk(TOPK).indices
    weights = CONFIG.routed_scaling_factor * scores[ids] / scores[ids].sum()
    return torch.einsum("k,h,kho->o", weights, token, experts[ids])


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    hidden = torch.randn(TOKENS, HIDDEN)
    experts = torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5
    logits = hidden @ torch.randn(HIDDEN, EXPERTS) / HIDDEN**0.5
    bias = torch.randn(EXPERTS) / 10

    with moeroute.connect(*sys.argv[1:]) as router:
        routes = router.route(CONFIG, logits, bias, block_size=BLOCK)

    actual = grouped_layer(hidden, experts, routes)
    expected = torch.stack(
        [plain_layer(hidden[t], experts, logits[t], bias) for t in range(TOKENS)]
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    error = (actual - expected).abs().max()
    print(f"On {actual.device}, the grouped GEMM matches the plain layer to {error:.1e}.")


if __name__ == "__main__":
    main()
