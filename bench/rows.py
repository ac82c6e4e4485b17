"""Times quantize, permute, combine and a float32 gate beside vLLM's, and counting the load.

It needs vLLM and a GPU.
"""

import functools
from collections.abc import Callable

import torch
from peers import print_table, time_call
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import deep_gemm_utils
from vllm.model_executor.layers.fused_moe.router import gate_linear  # noqa: F401 For its op.
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from moeroute import _native, ops

TOKENS = (1, 16, 128, 1024, 4096)
SHAPES = ((2048, 128), (7168, 256))
GATE_SHAPE = (3072, 256)  # MiniMax-M2's.
Pair = tuple[Callable[[], object], Callable[[], object]]


def ends(hidden: int, experts: int, tokens: int) -> dict[str, Pair]:
    """moeroute's call and vLLM's, for 8 experts a token and DeepGEMM's blocks."""
    states = torch.randn(tokens, hidden).bfloat16()
    weights, ids = torch.rand(tokens, experts).topk(8)
    ids = ids.int()
    layout = {"num_experts": experts, "block_size": 128, "group_size": 128}
    permute = functools.partial(
        ops.permute, states, ids, **layout, transposed_scales=True, skip_padding=True
    )
    rows, _, table, *_ = permute()
    products, sums = torch.randn(rows.shape, dtype=torch.bfloat16), torch.empty_like(states)
    in_order = products[table]

    def their_permute() -> object:
        quantized = per_token_group_quant_fp8(states, 128)
        return deep_gemm_utils.deepgemm_moe_permute(*quantized, ids, experts, None, None, rows)

    return {
        "quantize": (lambda: ops.quantize(states), lambda: per_token_group_quant_fp8(states, 128)),
        "permute, quantising": (permute, their_permute),
        "combine, in order": (
            lambda: ops.combine(in_order),
            lambda: _custom_ops.moe_sum(in_order, sums),
        ),
        "combine, permuted": (
            lambda: ops.combine(products, weights, table),
            lambda: deep_gemm_utils.deepgemm_unpermute_and_reduce(
                products, ids, weights, table, None, sums
            ),
        ),
    }


def wide_gate(hidden: int, experts: int, tokens: int) -> dict[str, Pair]:
    """vLLM's is its own kernel up to 32 tokens, and then cuBLAS: not its CuTe DSL kernel."""
    states, weight = torch.randn(tokens, hidden).bfloat16(), torch.randn(experts, hidden)
    theirs = torch.ops.vllm.fp32_router_gemm_dispatch
    return {
        "float32 gate": (lambda: ops.gate(states, weight), lambda: theirs(states, weight, False))
    }


def counting_us(tokens: int, layers: int = 58) -> float:
    """The one launch that follows a step of DeepSeek-V3 under MOEROUTE_METRICS, for each layer."""
    ids = torch.randint(256, (layers, tokens * 8), dtype=torch.int32)
    totals = [torch.zeros(layers, size, dtype=torch.int64) for size in (256, 8)]
    return time_call(lambda: _native.add_to_histogram(ids, *totals)) / layers


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU, and torch finds none")
    torch.set_default_device("cuda")
    for make, (hidden, experts) in (*((ends, each) for each in SHAPES), (wide_gate, GATE_SHAPE)):
        tables: dict[str, dict[str, dict[int, float]]] = {}
        for tokens in TOKENS:
            for name, pair in make(hidden, experts, tokens).items():
                for label, call in zip(("moeroute", "vLLM"), pair, strict=True):
                    call()  # Some kernels are compiled at their first call.
                    tables.setdefault(name, {}).setdefault(label, {})[tokens] = time_call(call)
        for name, table in tables.items():
            print_table(f"{name}, {hidden} x {experts}", table)
    print(
        "\nCounting the load, microseconds a layer:",
        *(f"{each}: {counting_us(each):.2f}" for each in TOKENS),
    )


if __name__ == "__main__":
    main()
