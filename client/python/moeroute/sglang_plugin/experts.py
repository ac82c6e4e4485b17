"""What stands in for the functions that SGLang's experts call, during a layer's step.

Each takes the layer, its step, the call of SGLang's own function, and then that call's arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.moe_runner import deep_gemm
from torch import Tensor

from .._api.results import Alignment, Permuted, Quantized
from .._engine.layer import Layer
from .._engine.step import Blocks, Quantization, Step, Sum
from . import marlin
from .spec import SglangStep

Stock = Callable[..., Any]


def quantize(
    layer: Layer, step: SglangStep, stock: Stock, x: Tensor, *given: Any, **named: Any
) -> Any:
    if x is not step.experts_input:
        return stock()
    if len(given) != 1 or any(each is not False for each in named.values()):
        layer.note("quantize", "its activations' scales have another layout")
        return stock()
    return layer.quantize(step, x, Quantization(given[0], False), lambda: Quantized(*stock()))


def align(
    layer: Layer,
    step: SglangStep,
    stock: Stock,
    topk_ids: Tensor,
    block_size: int,
    num_experts: int = 0,
    ignore_invalid_expert: bool = False,
    return_inactive_prefix_count: bool = False,
    **named: Any,
) -> Any:
    """A single token's comes without `num_experts`."""
    if any(each is not False for each in named.values()):
        layer.note("alignment", "its experts want more than an alignment")
    elif not (ignore_invalid_expert or topk_ids is step.valid_ids):
        layer.note(
            "alignment", "some routes may go to no expert here, and SGLang zeroes their rows"
        )
    else:
        # Triton's experts size their buffers for one more expert, that of the dropped routes.
        routes, experts = topk_ids.numel(), num_experts or step.local_experts
        length = routes + min(routes, experts + 1) * (block_size - 1)
        blocks = Blocks(block_size, experts, None, length=length)
        return layer.align(step, topk_ids, blocks, lambda: Alignment(*stock()))
    return stock()


def pre_permute_for(layer: Layer, step: Step, stock: Stock, *given: Any, **named: Any) -> Any:
    found = stock()
    if found is not deep_gemm.pre_permute_standard_to_deep_gemm:
        return found
    return functools.partial(_permute, layer, found)


def _why_not_permuted(dispatched: Any, weights: Any, config: Any) -> str:
    if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0:
        return "DeepGEMM packs its scales on this GPU"
    if weights.w13_weight.dtype != torch.float8_e4m3fn or weights.use_mxfp8:
        return "its DeepGEMM experts are not in FP8 with float32 scales"
    if dispatched.hidden_states_pre_quant is not None:
        return "its model quantises the rows for the shared experts too"
    if deep_gemm._should_use_masked_standard_layout(config, weights, dispatched.hidden_states):
        return "where memory allows, SGLang gives DeepGEMM its masked layout"
    return ""


def _permute(
    layer: Layer, stock: Stock, dispatched: Any, weights: Any, config: Any, state: dict[str, Any]
) -> Any:
    """DeepGEMM's compact layout."""
    states, (topk_weights, ids, _) = dispatched.hidden_states, dispatched.topk_output
    if not (len(ids) and layer.takes("alignment", _why_not_permuted(dispatched, weights, config))):
        return stock(dispatched, weights, config, state)
    group_size, experts = (weights.block_shape or (128, 128))[1], config.num_local_experts
    size = deep_gemm_wrapper.get_contiguous_layout_alignment(ids.numel(), experts)
    quantized = Quantized(*fp8_kernel.sglang_per_token_group_quant_fp8(states, group_size))
    state.update(
        topk_ids=ids,
        topk_weights=topk_weights,
        hidden_states_shape=states.shape,
        hidden_states_dtype=states.dtype,
        hidden_states_device=states.device,
        contiguous_layout_alignment=size,
    )

    def theirs() -> Permuted:
        made = stock(dispatched._replace(hidden_states_pre_quant=quantized), weights, config, state)
        rows, scales = made.hidden_states, made.hidden_states_scale.T
        return Permuted(rows, scales, state["src2dst"], made.m_indices, made.m_indices)

    # In a step of its own: the top-k's call permutes only into room that an engine keeps.
    blocks = Blocks(size, experts, None, local_experts=experts)
    made = layer.permute(Step(), quantized, ids, blocks, None, theirs)
    state.update(src2dst=made.row_of_route, all_tokens=len(made.rows))
    return deep_gemm.DeepGemmRunnerInput(
        hidden_states=made.rows,
        hidden_states_scale=made.scales.T,
        use_masked_gemm=False,
        m_indices=made.expert_of_row,
        activation_scale_block_size=group_size,
    )


def transpose_scales(layer: Layer, step: Step, stock: Stock, input_scale: Tensor) -> Any:
    """`permute` has done so."""
    is_done = input_scale.stride() == (1, len(input_scale)) and len(input_scale) % 4 == 0
    return input_scale if is_done else stock()


def add_rows(layer: Layer, step: SglangStep, stock: Stock, *given: Any, **named: Any) -> Any:
    """It takes the rows, the output, and maybe a scale."""
    if named or len(given) > 3:
        return stock()
    rows, output, scale = (*given, 1.0)[:3]
    rows = marlin.without_padding(layer, step, rows, output)
    layer.combine(step, Sum(rows, scale=scale), output, stock)
    return output


def gather_rows(
    layer: Layer,
    step: Step,
    stock: Stock,
    down_output: Tensor,
    output: Tensor,
    src2dst: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    topk: int,
    num_tokens: int,
    hidden_size: int,
    routed_scaling_factor: float,
    lora_delta: Tensor | None = None,
) -> None:
    if lora_delta is not None:
        layer.note("combine", "its sum adds LoRA's rows")
        stock()
        return
    rows, row_of_route = down_output.view(-1, hidden_size), src2dst.view_as(topk_ids)
    terms = Sum(rows, topk_weights.float(), row_of_route, topk_ids, scale=routed_scaling_factor)
    layer.combine(step, terms, output, stock)
