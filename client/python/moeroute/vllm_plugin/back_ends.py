"""What stands in for the functions that vLLM's experts call, during a layer's step.

Each takes the layer, its step, the call of vLLM's own function, and then that call's arguments.
hooks.py wraps a function only if its parameters are the first of these.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

from .._api.results import Alignment, Permuted, Quantized, Topk
from .._engine.layer import Layer
from .._engine.ragged import Ragged
from .._engine.shadow_mode import ShadowLayer
from .._engine.step import Blocks, Quantization, Step, Sum
from .spec import TRITON_KERNELS, VLLM, VllmSpec

Stock = Callable[[], Any]
_MOST_HIDDEN = 32_768
_skipped_counts: dict[Any, Tensor] = {}


def quantize(
    layer: Layer,
    step: Step,
    stock: Stock,
    A: Tensor,
    A_scale: Tensor | None,
    per_act_token: bool,
    block_shape: list[int] | None = None,
    is_scale_transposed: bool = False,
) -> Any:
    if block_shape is None and not (per_act_token and A_scale is None):
        reason = "its activations have one scale for a whole batch"
    elif is_scale_transposed or A.ndim != 2 or A.shape[1] > _MOST_HIDDEN:
        reason = "its activations or their scales have another layout"
    else:
        rounds = bool(block_shape) and deep_gemm.is_deep_gemm_e8m0_used()
        how = Quantization(block_shape[1] if block_shape else 0, rounds)
        return layer.quantize(step, A, how, lambda: Quantized(*stock()))
    layer.note("quantize", reason)
    return stock()


def align(
    layer: Layer,
    step: Step,
    stock: Stock,
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> Any:
    if pad_sorted_ids or return_scatter_idx:
        layer.note("alignment", "at some batch sizes its experts want more than an alignment")
        return stock()
    blocks = Blocks(block_size, num_experts, expert_map, not ignore_invalid_experts)
    return layer.align(step, topk_ids, blocks, lambda: Alignment(*stock()))


def assign(
    layer: Layer, step: Step, stock: Stock, topk_ids: Tensor, *more: Any, **options: Any
) -> Any:
    """Where it skips the alignment, vLLM fills a new tensor with a count that never changes."""
    if isinstance(layer, ShadowLayer) or not layer.takes("alignment"):
        return stock()
    has_tensors = any(isinstance(each, Tensor) for each in (*more, *options.values()))
    key = None if has_tensors else (topk_ids.shape, topk_ids.device, repr((more, options)))
    if key in _skipped_counts:
        return None, topk_ids.view(-1), _skipped_counts[key]
    sorted_ids, _, count = assignment = stock()
    if key and sorted_ids is None and VLLM.can_wait(count):
        _skipped_counts[key] = count.cpu().to(count.device)  # So that it is there for every stream.
    return assignment


def permute(
    layer: Layer,
    step: Step,
    stock: Stock,
    aq: Tensor,
    aq_scale: Tensor,
    topk_ids: Tensor,
    local_num_experts: int,
    expert_map: Tensor | None,
    expert_tokens_meta: Any,
    aq_out: Tensor | None = None,
    block_size: int | None = None,
    use_psum_layout: bool = False,
) -> Any:
    # Elsewhere DeepGEMM repacks the scales, and insists on those of the padding too.
    if aq_scale.dtype != torch.float32 or not current_platform.is_device_capability(90):
        layer.note("alignment", "DeepGEMM packs its scales on this GPU")
        return stock()
    if aq_out is None or getattr(expert_tokens_meta, "expert_num_tokens_cpu", None) is not None:
        layer.note("alignment", "its exchange between ranks has counted the rows on the host")
        return stock()
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import compute_aligned_M_and_alignment

    largest = deep_gemm.get_mk_alignment_for_contiguous_layout()[0]
    size = compute_aligned_M_and_alignment(*topk_ids.shape, local_num_experts, largest, None)[1]

    def theirs() -> Permuted:
        rows, scales, layout, row_of_route, _ = stock()
        return Permuted(rows, scales.T, row_of_route, layout, layout)

    experts = local_num_experts if expert_map is None else len(expert_map)
    blocks = Blocks(size, experts, expert_map, local_experts=local_num_experts)
    made = layer.permute(step, Quantized(aq, aq_scale), topk_ids, blocks, aq_out, theirs)
    layout = made.expert_ends if use_psum_layout else made.expert_of_row
    return made.rows, made.scales.T[: len(aq_out)], layout, made.row_of_route, size


def _routing_data(
    layer: Layer, step: Step, routes: Topk, blocks: Blocks, stock: Stock
) -> tuple[Any, Any, Any]:
    routing = sys.modules["triton_kernels.routing"]

    def theirs() -> Ragged:
        data, gather, _ = stock()
        return Ragged(
            gather.dst_indx, gather.src_indx, data.gate_scal, *vars(data.expt_data).values()
        )

    row_of_route, route_of_row, weights, *tables = layer.ragged(step, routes, blocks, theirs)
    sizes = (blocks.local_experts, routes.ids.shape[1])
    return (
        routing.RoutingData(weights, tables[0], *sizes, routing.ExptData(*tables)),
        routing.GatherIndx(route_of_row, row_of_route),
        routing.ScatterIndx(row_of_route, route_of_row),
    )


def routing_data(
    layer: Layer,
    step: Step,
    stock: Stock,
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_local_experts: int,
) -> Any:
    if not VllmSpec.fits_triton_kernels() or topk_ids.dtype == torch.int16:
        return stock()
    blocks = Blocks(1, num_local_experts, None, local_experts=num_local_experts)
    return _routing_data(layer, step, Topk(topk_weights.float(), topk_ids), blocks, stock)


def route_and_multiply(
    layer: Layer,
    step: Step,
    stock: Stock,
    hidden_states: Tensor,
    w1: Any,
    w2: Any,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    activation: Any = None,
    quant_config: Any = None,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    unpadded_N_w1: Any = None,
    unpadded_K_w1: Any = None,
    unpadded_N_w2: Any = None,
    unpadded_K_w2: Any = None,
    routing_replay_out: Tensor | None = None,
) -> Any:
    """triton_kernels' experts, which have a top-k of their own."""
    spec, module = layer.spec, sys.modules[TRITON_KERNELS]
    assert isinstance(spec, VllmSpec)
    if spec.why_no_topk() or not layer.may_take("topk"):
        return stock()
    routes = Topk(*spec.router._compute_routing(hidden_states, gating_output, None))
    blocks = Blocks(1, spec.config.num_experts, expert_map, local_experts=w1.shape[0])

    def own_tables() -> Any:
        ids = (
            routes.ids if expert_map is None else expert_map[routes.ids].where(routes.ids >= 0, -1)
        )
        return module.make_routing_data(ids.to(torch.int16), routes.weights, w1.shape[0])

    tables = _routing_data(layer, step, routes, blocks, own_tables)
    layer.note("combine", "triton_kernels sums within its matrix product's call")
    if isinstance(layer, ShadowLayer):
        return stock()
    if routing_replay_out is not None:
        routing_replay_out[: len(routes.ids)].copy_(routes.ids)
    return module.triton_kernel_fused_experts(
        torch.empty_like(hidden_states),
        hidden_states,
        w1,
        w2,
        *tables,
        topk=topk,
        quant_config=quant_config or module.FUSED_MOE_UNQUANTIZED_CONFIG,
        apply_router_weight_on_input=apply_router_weight_on_input,
        **({} if activation is None else {"activation": activation}),
    )


def add_rows(
    layer: Layer,
    step: Step,
    stock: Stock,
    input: Tensor,
    output: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> None:
    layer.combine(step, Sum(input, None, None, topk_ids, expert_map), output, stock)


def weigh_rows(
    layer: Layer,
    step: Step,
    stock: Stock,
    inputs: Tensor,
    topk_weights: Tensor,
    outputs: Tensor | None = None,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    num_valid_tokens: Tensor | None = None,
) -> Any:
    if outputs is None or num_valid_tokens is not None:
        layer.note("combine", "its exchange between ranks says how many tokens there are")
        return stock()
    layer.combine(
        step, Sum(inputs, topk_weights.float(), None, topk_ids, expert_map), outputs, stock
    )
    return outputs


def gather_rows(
    layer: Layer,
    step: Step,
    stock: Stock,
    a: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    inv_perm: Tensor,
    expert_map: Tensor | None,
    output: Tensor,
) -> None:
    layer.combine(step, Sum(a, topk_weights.float(), inv_perm, topk_ids, expert_map), output, stock)
