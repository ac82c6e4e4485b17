"""All of SGLang's functions that are wrapped, through its hook registry.

The registry is supported, but no target is stable, and SGLang only logs a hook that it cannot
apply. So each target is checked first, and none is wrapped unless all fit.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._engine import placements, running, settings
from .._engine.layer import report
from .._engine.load import Load
from .._engine.signatures import signature_mismatch
from .config import LOG

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_TOPK = "sglang.srt.layers.moe.topk"
_LOAD_MODEL = f"{_RUNNER}.load_model"
_FORWARD = f"{_RUNNER}.forward"
_STATE = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"
_SELECT = f"{_TOPK}.select_experts"
_POST_PROCESS = f"{_TOPK}._post_process_topk_ids"
_REBALANCE = "sglang.srt.eplb.eplb_algorithms.rebalance_experts"
_FIRST_PARAMETERS = {
    _LOAD_MODEL: "self",
    _FORWARD: "self, forward_batch",
    _STATE: "self, recv_req",
    _SELECT: "hidden_states, router_logits, topk_config",
    _POST_PROCESS: "topk_ids, topk_weights, topk_config, router_logits, layer_id, "
    "num_token_non_padded, expert_location_dispatch_info, padded_rows_masked, dp_real_rows, "
    "dp_rows_masked",
    _REBALANCE: "tokens_per_expert, num_physical_experts, num_local_physical_experts, num_groups, "
    "num_nodes, algorithm",
}
_KERNELS, _MOE = "sglang.kernels.ops", "sglang.srt.layers.moe"
# By target: its stand-in, and its parameters.
_IN_A_STEP = {
    f"{_KERNELS}.quantization.fp8_kernel.sglang_per_token_group_quant_fp8": (
        "experts.quantize",
        "x, group_size, ...",
    ),
    f"{_MOE}.fused_moe_triton.moe_align_block_size": (
        "experts.align",
        "topk_ids, block_size, num_experts, ignore_invalid_expert, return_inactive_prefix_count, "
        "...",
    ),
    f"{_KERNELS}.moe.moe_align_single_token.moe_align_single_token": (
        "experts.align",
        "topk_ids, block_size, return_inactive_prefix_count",
    ),
    f"{_MOE}.fused_moe_triton.fused_marlin_moe.fused_marlin_moe": (
        "marlin.experts",
        "hidden_states, w1, w2, w1_scale, w2_scale, gating_output, ...",
    ),
    f"{_KERNELS}.moe.moe_wna16_marlin.moe_wna16_marlin_gemm": (
        "marlin.product",
        "a, c_or_none, b_q_weight, b_bias_or_none, b_scales, global_scale_or_none, "
        "b_zeros_or_none, g_idx_or_none, perm_or_none, workspace, sorted_token_ids, expert_ids, "
        "num_tokens_post_padded, ...",
    ),
    "sglang.srt.layers.quantization.marlin_utils.marlin_make_workspace": (
        "marlin.workspace",
        "device, max_blocks_per_sm",
    ),
    f"{_MOE}.moe_runner.base.PermuteMethodPool.get_pre_permute": (
        "experts.pre_permute_for",
        "dispatch_output_format, ...",
    ),
    f"{_KERNELS}.moe.ep_moe_kernels.tma_align_input_scale": (
        "experts.transpose_scales",
        "input_scale",
    ),
    f"{_KERNELS}.moe.ep_moe_kernels.post_reorder_deepgemm": (
        "experts.gather_rows",
        "down_output, output, src2dst, topk_ids, topk_weights, topk, num_tokens, hidden_size, "
        "routed_scaling_factor, lora_delta",
    ),
    f"{_KERNELS}.moe.fused_moe_triton_kernels.moe_sum_reduce_triton": (
        "experts.add_rows",
        "input, output, routed_scaling_factor",
    ),
    f"{_KERNELS}.moe.moe_topk_sum.moe_topk_sum": ("experts.add_rows", "x, out, scale, ..."),
}
_ON_A_GPU = {
    "sgl_kernel.moe_sum_reduce": (
        "experts.add_rows",
        "input_tensor, output_tensor, routed_scaling_factor",
    )
}
# A router setting that is not among these could change the routes.
_KNOWN_RULES = """top_k use_grouped_topk topk_group num_expert_group renormalize shared_experts
    custom_routing_function correction_bias torch_native routed_scaling_factor
    apply_routed_scaling_factor_on_output fused_shared_experts_scaling_factor output_format
    runner_backend routing_method_type scoring_func sqrtsoftplus_log1p fused_gate_packed_ids
    allow_routed_experts_capture layer_id"""


def _mismatch(target: str, parameters: str) -> str:
    owner, _, name = target.rpartition(".")
    return signature_mismatch(pkgutil.resolve_name(owner), name, parameters)


def why_unfit() -> str:
    try:
        for module in (".blocks", ".eplb", _RUNNER.rpartition(".")[0]):
            importlib.import_module(module, __package__)
        for target, first in _FIRST_PARAMETERS.items():
            if reason := _mismatch(target, f"{first}, ..."):
                return reason
        rules = inspect.signature(pkgutil.resolve_name(f"{_TOPK}.TopKConfig")).parameters
    except (ImportError, AttributeError) as error:
        return str(error)
    unknown = set(rules) ^ set(_KNOWN_RULES.split())
    return f"its TopKConfig differs in {', '.join(sorted(unknown))}" if unknown else ""


def are_applied() -> bool:
    from sglang.srt.plugins.hook_registry import HookRegistry

    return _SELECT in HookRegistry._patched


def _why_unserved(runner: Any) -> str:
    from sglang.srt.runtime_context import get_exec

    if runner.device not in ("cpu", "cuda") or torch.version.hip:
        return "the device is neither a CPU nor an NVIDIA GPU"
    return "SGLang has --enable-torch-compile" if get_exec().graph.enable_torch_compile else ""


def _start_counting() -> None:
    from sglang.srt.runtime_context import get_parallel, get_serving

    from .spec import why_uncounted

    if reason := why_uncounted():
        LOG.warning("moeroute counts no load, as %s", reason)
    elif get_parallel().tp_rank == 0 and Load.current is None:
        Load.current = Load(settings.metrics(), get_serving().served_model_name or "", LOG)


def _require_applied(targets: Iterable[str]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry

    if missing := set(targets) - HookRegistry._patched:
        raise RuntimeError(
            f"SGLang has not applied moeroute's hooks to {', '.join(sorted(missing))}"
        )


@functools.cache
def wrap_experts(device: str) -> None:
    """Only in a worker that serves layers, since these modules are slow to import."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    targets = _IN_A_STEP | (_ON_A_GPU if device == "cuda" else {})
    try:
        importlib.import_module(".experts", __package__)
        reasons = [_mismatch(target, parameters) for target, (_, parameters) in targets.items()]
    except (ImportError, AttributeError) as error:
        reasons = [str(error)]
    if reason := next(filter(None, reasons), ""):
        LOG.warning("moeroute takes only the gate and top-k in this SGLang: %s", reason)
        return
    for target, (name, _) in targets.items():
        stand_in = pkgutil.resolve_name(f"{__package__}.{name}")
        HookRegistry.register(target, running.in_a_step(stand_in), HookType.AROUND)
    HookRegistry.apply_hooks()
    _require_applied(targets)


def _load_model(
    chosen: settings.Settings | None, targets: set[str], stock: Callable[..., Any], runner: Any
) -> Any:
    from . import blocks, eplb

    _require_applied(targets)
    if settings.eplb() and not runner.is_draft_worker:
        eplb.check(runner.model_config)
    result = stock(runner)
    if chosen and (reason := _why_unserved(runner)):
        LOG.warning("moeroute serves no layer, as %s", reason)
    elif chosen:
        if chosen.mode != "counting":
            wrap_experts(runner.device)
        blocks.adopt(runner.model, chosen, "draft" if runner.is_draft_worker else "")
        if settings.metrics():
            _start_counting()
    return result


def _forward(
    stock: Callable[..., Any], runner: Any, forward_batch: Any, *more: Any, **named: Any
) -> Any:
    """Warm-up and the capture of graphs do not pass here."""
    from . import blocks

    tokens = 0 if runner.is_draft_worker else len(forward_batch.input_ids)
    with Load.current.step(tokens) if Load.current and tokens else contextlib.nullcontext():
        output = stock(runner, forward_batch, *more, **named)
    if tokens:
        blocks.warn_of_unreached()
    return output


def _with_report(stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
    output = stock(*given, **named)
    output.internal_state["moeroute"] = report()
    return output


def install(chosen: settings.Settings | None) -> None:
    if settings.eplb_placement():
        placements.read_saved()  # So that a bad file is refused before any worker starts.
    if reason := why_unfit():
        LOG.warning("moeroute does nothing, as it does not fit this SGLang: %s", reason)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from . import blocks, eplb

    hooks: dict[str, Callable[..., Any]] = {}
    if chosen:
        hooks |= {
            _SELECT: blocks.select_experts,
            _POST_PROCESS: blocks.post_process,
            _FORWARD: _forward,
            _STATE: _with_report,
        }
    if settings.eplb():
        hooks[_REBALANCE] = eplb.rebalance_experts
    hooks[_LOAD_MODEL] = functools.partial(_load_model, chosen, set(hooks))
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
