"""All that the plugin replaces in vLLM.

vLLM's hook for a runner goes by the exact class: it misses subclasses, which then lose LoRA too.
It has none for the alignment. So no class is exchanged here, and these are wrapped instead:

    MoERunner.__init__          to find every layer
    a runner's _forward_impl    to see its step, and to stand in for its gate
    a router's _compute_routing capture, expert placement and the ids' dtype stay around it
    moe_align_block_size        as the Triton experts call it, and only within such a step
    _prepare_expert_assignment  likewise, to spare a launch where it skips the alignment

In an FFN worker, which nothing compiles, so is a runner's _maybe_apply_routed_scale_to_output.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.worker_base import WorkerBase

from .._engine.layer import Layer
from .._engine.logits import count_tokens
from .._engine.modes import layer_for
from .._engine.step import Blocks, Step
from . import config, refresh, report
from .afd.layer import ExchangeLayer
from .config import LOG
from .spec import VLLM, VllmSpec


class _Thread(threading.local):
    running: tuple[Layer, Step] | None = None
    next_step: Step | None = None


_THREAD = _Thread()  # Each micro-batch has a thread.


def give_step(step: Step) -> None:
    """The next layer that this thread runs fills in that record, and takes what it has already."""
    _THREAD.next_step = step


class _WithGate:
    """The runner, as its own `_forward_impl` sees it. No other code meets this gate."""

    def __init__(self, runner: Any, gate: Callable[[Tensor], Any]) -> None:
        vars(self).update(_runner=runner, gate=gate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._runner, name, value)


def _gate(layer: Layer, stock: Any, hidden_states: Tensor) -> Any:
    logits = layer.gate(hidden_states)
    return stock(hidden_states) if logits is None else (logits, None)


def _forward_impl(layer: Layer, spec: VllmSpec, *arguments: Any, **options: Any) -> Any:
    runner = seen = spec.runner
    if "gate" in layer.stages:
        if reason := spec.why_no_gate():
            layer.note("gate", reason)
        else:
            seen = _WithGate(runner, functools.partial(_gate, layer, runner.gate))
    outer, step = _THREAD.running, _THREAD.next_step or Step()
    _THREAD.running, _THREAD.next_step = (layer, step), None
    try:
        output = type(runner)._forward_impl(seen, *arguments, **options)
    finally:
        _THREAD.running = outer
    layer.finish(step)
    if not step.router_called:
        layer.note("topk", spec.why_no_topk() or "its runner did not call its router")
    if "alignment" in layer.stages and "alignment" not in layer.reasons:
        method = runner.routed_experts.quant_method
        experts = type(method.moe_kernel.fused_experts if method.moe_kernel else method).__name__
        layer.note("alignment", f"its experts ({experts}) have not asked for a Triton alignment")
    return output


def _compute_routing(
    layer: Layer,
    spec: VllmSpec,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    router = spec.router

    def stock() -> Any:
        return type(router)._compute_routing(
            router, hidden_states, router_logits, indices_type, input_ids=input_ids
        )

    # A model may call the router itself, and more than once in a step.
    running, step = _THREAD.running or (None, Step())
    if running is not layer or step.router_called:
        step = Step()
    return layer.topk(
        step, router_logits, spec.inputs(count_tokens(router_logits), input_ids), stock
    )


def _finding_layers(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(runner: Any, *arguments: Any, **options: Any) -> None:
        stock(runner, *arguments, **options)
        if not (settings := config.read()):
            return
        if (
            getattr(get_current_vllm_config().kernel_config, "monokernel", False)
            and not Layer.by_name
        ):
            LOG.warning("moeroute may miss decode steps: with --monokernel a model runs its own")
        spec = VllmSpec(runner)
        layer = (ExchangeLayer if config.afd() else layer_for)(spec, settings)
        runner._forward_impl = functools.partial(_forward_impl, layer, spec)
        if spec.has_stock_router:
            runner.router._compute_routing = functools.partial(_compute_routing, layer, spec)
        else:
            layer.note("topk", spec.why_unsupported)

    return init


def _aligning(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def align(
        topk_ids: Tensor,
        block_size: int,
        num_experts: int,
        expert_map: Tensor | None = None,
        *more: Any,
        ignore_invalid_experts: bool = False,
        **options: Any,
    ) -> Any:
        if _THREAD.running and not (more or options):
            layer, step = _THREAD.running
            blocks = Blocks(block_size, num_experts, expert_map, not ignore_invalid_experts)
            if alignment := layer.align(step, topk_ids, blocks):
                return alignment
        if ignore_invalid_experts:
            options["ignore_invalid_experts"] = True
        return stock(topk_ids, block_size, num_experts, expert_map, *more, **options)

    return align


def _assigning(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Where it skips the alignment, vLLM fills a new tensor with a count that never changes."""
    counts: dict[Any, Tensor] = {}

    @functools.wraps(stock)
    def assign(topk_ids: Tensor, tuning: dict[str, Any], *more: Any, **options: Any) -> Any:
        if not _THREAD.running or "alignment" not in _THREAD.running[0].stages:
            return stock(topk_ids, tuning, *more, **options)
        others = (*more, *options.items())
        has_tensors = any(isinstance(each, Tensor) for each in (*more, *options.values()))
        key = None if has_tensors else (topk_ids.shape, topk_ids.device, repr((tuning, others)))
        if key in counts:
            return None, topk_ids.view(-1), counts[key]
        sorted_ids, _, count = assignment = stock(topk_ids, tuning, *more, **options)
        if key and sorted_ids is None and VLLM.can_wait(count):
            counts[key] = count.cpu().to(count.device)  # So that it is there for every stream.
        return assignment

    return assign


def _scaling(runner: Any, shared: Tensor | None, routed: Tensor) -> Any:
    """With no shared output left, the runner launches no sum of its own."""
    transform = runner.routed_output_transform  # It comes before the sum.
    # In float16 vLLM scales the shared output down instead.
    if shared is None or routed.dtype == torch.float16 or transform is not None:
        return type(runner)._maybe_apply_routed_scale_to_output(runner, shared, routed)
    return None, torch.add(shared, routed, alpha=runner.routed_scaling_factor)


def fuse_sums(runners: Iterable[Any]) -> None:
    """Each is to scale its routed experts' output and add its shared experts' in one launch."""
    name = "_maybe_apply_routed_scale_to_output"
    if reason := signature_mismatch(MoERunner, name, "self, shared_output, fused_output"):
        LOG.warning("moeroute leaves a launch, as it does not fit this vLLM: %s", reason)
        return
    for runner in runners:
        if type(runner) is MoERunner:  # A subclass may need the two outputs apart.
            setattr(runner, name, functools.partial(_scaling, runner))


def signature_mismatch(owner: Any, name: str, parameters: str) -> str:
    """Why it cannot be wrapped, if so. `parameters` may end with dots."""
    function = getattr(owner, name, None)
    if function is None:
        return f"{owner.__name__} has no {name}"
    found = ", ".join(inspect.signature(function).parameters)
    first, dots, _ = parameters.partition(", ...")
    if found == first or (dots and found.startswith(f"{first}, ")):
        return ""
    return f"{owner.__name__}.{name} must take ({parameters}), got ({found})"


def install(mode: str) -> None:
    if hasattr(WorkerBase, "moeroute_report"):
        return
    # An engine in another process takes a method's name, and no function.
    WorkerBase.moeroute_report, WorkerBase.moeroute_refresh = report, refresh

    if reason := signature_mismatch(
        MoERunner, "_forward_impl", "self, hidden_states, ..."
    ) or signature_mismatch(
        BaseRouter,
        "_compute_routing",
        "self, hidden_states, router_logits, indices_type, input_ids",
    ):
        LOG.warning("moeroute serves no layer, as it does not fit this vLLM: %s", reason)
        return
    MoERunner.__init__ = _finding_layers(MoERunner.__init__)
    for module in (fused_moe, triton_moe):
        if reason := signature_mismatch(
            module, "moe_align_block_size", "topk_ids, block_size, num_experts, expert_map, ..."
        ):
            LOG.warning("moeroute leaves the alignment, as it does not fit this vLLM: %s", reason)
        else:
            module.moe_align_block_size = _aligning(module.moe_align_block_size)
        if reason := signature_mismatch(
            module, "_prepare_expert_assignment", "topk_ids, config, ..."
        ):
            LOG.warning("moeroute leaves a launch, as it does not fit this vLLM: %s", reason)
        else:
            module._prepare_expert_assignment = _assigning(module._prepare_expert_assignment)
    LOG.info("moeroute routes MoE layers in %s mode", mode)
