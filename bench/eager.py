"""The host's time for an eager call from PyTorch: DeepSeek-V3's shape, 16 tokens."""

import statistics
import time
from collections.abc import Callable

import torch

import moeroute
from moeroute import ops, vllm_ops

CALLS = 200  # Few enough that the GPU's queue never fills.


def time_host(call: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(1e6 * (time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def main() -> None:
    # The CPU routes in the call, so there it gets no tokens.
    device, tokens = ("cuda", 16) if torch.cuda.is_available() else ("cpu", 0)
    logits = torch.randn(tokens, 256, dtype=torch.bfloat16, device=device)
    bias = torch.randn(256, device=device)
    flat = ops.topk_sigmoid(logits, topk=8)
    aligned = ops.align_block_size(flat[1], num_experts=256, block_size=64)
    router, config = moeroute.local(), moeroute.RouterConfig(num_experts=256, topk=8)
    calls: dict[str, Callable[[], object]] = {
        "torch.neg, for scale": lambda: torch.neg(bias),
        "vllm_ops.topk_sigmoid": lambda: vllm_ops.topk_sigmoid(*flat, logits, True, bias),
        "vllm_ops.moe_align_block_size": lambda: vllm_ops.moe_align_block_size(
            flat[1], 256, 64, *aligned
        ),
        "vllm_ops.grouped_topk": lambda: vllm_ops.grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1),
        "ops.grouped_topk": lambda: ops.grouped_topk(
            logits, bias, num_expert_group=8, topk_group=4, topk=8, scoring_func="sigmoid"
        ),
        "ops.topk_sigmoid": lambda: ops.topk_sigmoid(logits, bias, topk=8),
        "ops.route": lambda: ops.route(logits, bias, topk=8, block_size=64),
        "Router.topk_sigmoid": lambda: router.topk_sigmoid(logits, bias, topk=8),
        "Router.route": lambda: router.route(config, logits, bias, block_size=64),
    }
    print("Microseconds in inference mode, and outside it")
    for name, call in calls.items():
        with torch.inference_mode():
            inside = time_host(call)
        print(f"{name:32} {inside:5.1f} {time_host(call):5.1f}")


if __name__ == "__main__":
    main()
