"""All that the plugin replaces in vLLM.

vLLM's hook for a runner goes by the exact class: it misses subclasses, which then lose LoRA too.
It has none for what the experts call. So no class is exchanged here, and these are wrapped instead:

    MoERunner.__init__           to find every layer
    a runner's _forward_impl     to see its step, and to stand in for its gate
    a router's _compute_routing  for the top-k, and its _apply_eplb_mapping for the ids that count
    the `forward` of a gate that the model calls itself, which then waits for the step
    the three of _add_shared_in_step, so that one kernel sums the routed and the shared experts
    the functions of _IN_A_STEP, which are vLLM's own at any other time
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.worker_base import WorkerBase

from .. import __version__
from .._engine import running
from .._engine.layer import Layer
from .._engine.local_mode import LocalLayer
from .._engine.modes import layer_for
from .._engine.signatures import signature_mismatch
from .._engine.step import Step, Sum
from . import back_ends, config, load, own_gates, refresh, report
from .afd.layer import ExchangeLayer
from .config import LOG
from .spec import TRITON_KERNELS, VllmSpec, is_linear

_MOE = "vllm.model_executor.layers.fused_moe"
_IN_A_STEP: dict[tuple[str, str], Callable[..., Any]] = {
    (f"{_MOE}.utils", "_fp8_quantize"): back_ends.quantize,
    (f"{_MOE}.fused_moe", "moe_align_block_size"): back_ends.align,
    (f"{_MOE}.fused_moe", "_prepare_expert_assignment"): back_ends.assign,
    (triton_moe.__name__, "moe_align_block_size"): back_ends.align,
    (triton_moe.__name__, "_prepare_expert_assignment"): back_ends.assign,
    (f"{_MOE}.experts.marlin_moe", "moe_align_block_size"): back_ends.align,
    (f"{_MOE}.experts.fused_humming_moe", "moe_align_block_size"): back_ends.align,
    (f"{_MOE}.experts.fused_humming_moe", "moe_fused_mul_sum"): back_ends.weigh_rows,
    (f"{_MOE}.experts.deep_gemm_moe", "deepgemm_moe_permute"): back_ends.permute,
    (f"{_MOE}.experts.deep_gemm_moe", "deepgemm_unpermute_and_reduce"): back_ends.gather_rows,
    (TRITON_KERNELS, "make_routing_data"): back_ends.routing_data,
    (TRITON_KERNELS, "triton_kernel_moe_forward"): back_ends.route_and_multiply,
    ("vllm._custom_ops", "moe_sum"): back_ends.add_rows,
}
# Nothing reads their sum before the runner's step ends, unless ranks exchange it.
_SUM_LAST = {
    "DeepGemmExperts",
    "HummingIndexedExperts",
    "MarlinExperts",
    "TritonExperts",
    "TritonOrDeepGemmExperts",
}
_ADDED = object()  # In place of the shared experts' output.
_unwrapped: list[tuple[str, str]] = []  # Of _IN_A_STEP, in modules that vLLM has yet to import.


class _Thread(threading.local):
    next_step: Step | None = None
    entered: Any = None  # The runner that vLLM's op has just looked up.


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


def _gate(layer: Layer, step: Step, stock: Any, hidden_states: Tensor) -> Any:
    logits = layer.gate(step, hidden_states)
    return stock(hidden_states) if logits is None else (logits, None)


def _forward_impl(
    layer: Layer,
    spec: VllmSpec,
    hidden_states: Tensor,
    router_logits: Any,
    *more: Any,
    **named: Any,
) -> Any:
    runner = seen = spec.runner
    step = _THREAD.next_step or Step()
    adds_shared = _THREAD.entered is runner and _adds_shared(layer, runner)
    _THREAD.next_step = _THREAD.entered = None
    step.first_token = step.first_token or 0
    _wrap_experts()
    if spec.models_gate and router_logits.shape[-1] == spec.models_gate.input_size:
        stock = functools.partial(type(spec.models_gate).forward, spec.models_gate)
        states = hidden_states if router_logits.is_set_to(hidden_states) else router_logits
        logits = _gate(layer, step, stock, states)
        router_logits = logits[0] if isinstance(logits, tuple) else logits
    elif reason := "other code has hooked its gate" if spec.models_gate else spec.why_no_gate():
        layer.note("gate", reason)
    elif "gate" in layer.stages:
        seen = _WithGate(runner, functools.partial(_gate, layer, step, runner.gate))
    step.sum_waits = adds_shared and _sums_last(spec)
    with running.step_of(layer, step):
        output = type(runner)._forward_impl(seen, hidden_states, router_logits, *more, **named)
    if adds_shared:
        shared, routed = output
        terms = step.sum or Sum(routed[:, None])
        room = routed if step.sum else torch.empty_like(routed)
        output = shared, terms.write(room, shared, runner.routed_scaling_factor)
    if not step.router_called:
        layer.note("topk", spec.why_no_topk() or "its runner did not call its router")
    layer.note_unreached(spec.experts_name)
    layer.record_load(step)
    layer.finish(step)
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
    current, step = running.now() or (None, Step())
    if current is not layer or step.router_called:
        step = Step()
    elif layer.settings.mode == "local" and not (step.routed or spec.why_unsupported):
        step.options = spec.placement()
    if indices_type is not None:
        step.options["ids_dtype"] = str(indices_type).removeprefix("torch.")
    inputs = spec.inputs(router_logits.shape[0], input_ids)
    return layer.topk(step, router_logits, inputs, stock)


def _apply_eplb_mapping(layer: Layer, spec: VllmSpec, topk_ids: Tensor) -> Tensor:
    current, step = running.now() or (None, Step())
    if step.routed and step.routed.ids is topk_ids and "num_physical_experts" in step.options:
        spec.record_load(topk_ids)
    else:
        topk_ids = type(spec.router)._apply_eplb_mapping(spec.router, topk_ids)
    if current is layer:
        layer.note_ids(step, topk_ids)
    return topk_ids


def _adds_shared(layer: Layer, runner: Any) -> bool:
    """Whether the runner's step also scales its output and adds the shared experts'.

    torch.compile traces this. In float16 vLLM scales the shared output down instead.
    """
    return (
        "_maybe_apply_routed_scale_to_output" in runner.__dict__
        and layer.settings.mode == "local"
        and "combine" not in layer.settings.leave
        and runner.routed_output_transform is None
        and runner.routed_input_transform is None
        and not runner._fused_output_is_reduced
        and runner.moe_config.in_dtype != torch.float16
        and runner.moe_config.hidden_dim == runner.moe_config.hidden_dim_unpadded
    )


def _sums_last(spec: VllmSpec) -> bool:
    runner = spec.runner
    return (
        spec.experts_name() in _SUM_LAST
        and type(runner._quant_method).__module__.startswith("vllm.")
        and type(runner._quant_method.moe_kernel.prepare_finalize).__name__
        == "MoEPrepareAndFinalizeNoDPEPModular"
        and type(runner.routed_experts).__name__ == "RoutedExperts"
        and "forward_modular" not in vars(runner.routed_experts)
        and not (runner.do_naive_dispatch_combine or runner.moe_config.pcp_size > 1)
    )


def _add_shared_in_step(layer: Layer, runner: Any) -> None:
    """Only a step that comes through the runner's `forward`, since other callers add it themselves.

    That calls vLLM's op, which looks the runner up with get_layer_from_name.
    """
    name, entry = "_maybe_apply_routed_scale_to_output", runner._forward_entry
    if type(runner) is not MoERunner or not hasattr(moe_runner.get_layer_from_name, "__wrapped__"):
        return

    def enter(*arguments: Any) -> Any:
        result = entry(*arguments)
        return (_ADDED, result[1]) if _adds_shared(layer, runner) else result

    def scale(shared: Any, routed: Tensor) -> Any:
        if shared is _ADDED:
            return None, routed
        return MoERunner._maybe_apply_routed_scale_to_output(runner, shared, routed)

    vars(runner).update({"_forward_entry": enter, name: scale})


def _looking_up(stock: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.wraps(stock)
    def look_up(layer_name: str) -> Any:
        _THREAD.entered = runner = stock(layer_name)
        return runner

    return look_up


def _take_models_gate(block: Any, name: str, child: Any) -> None:
    """torch calls this as each module gets a child. The gate's input will stand for its logits."""
    if not (gate_name := own_gates.name_in(block.__class__)):
        return
    children = {**block._modules, name: child}
    gate, spec = children.get(gate_name), getattr(children.get("experts"), "_moeroute_spec", None)
    if not (spec and gate and is_linear(gate)) or "forward" in vars(gate):
        return
    if gate.input_size == gate.output_size or spec.runner.gate is not None:
        return

    def forward(hidden_states: Tensor) -> Any:
        if gate._forward_hooks:
            return type(gate).forward(gate, hidden_states)
        return (hidden_states, None) if gate.return_bias else hidden_states

    spec.models_gate, spec.waiting_forward, gate.forward = gate, forward, forward


def _finding_layers(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(runner: Any, *arguments: Any, **options: Any) -> None:
        stock(runner, *arguments, **options)
        if not (settings := config.read()):
            return
        engine = get_current_vllm_config()
        if getattr(engine.kernel_config, "monokernel", False) and not Layer.by_name:
            LOG.warning("moeroute may miss decode steps: with --monokernel a model runs its own")
        spec = VllmSpec(runner)
        layer = (ExchangeLayer if config.afd() else layer_for)(spec, settings)
        runner._forward_impl = functools.partial(_forward_impl, layer, spec)
        if spec.has_known_router:
            runner.router._compute_routing = functools.partial(_compute_routing, layer, spec)
        else:
            layer.note("topk", spec.why_unsupported)
        if isinstance(runner.router, BaseRouter):
            runner.router._apply_eplb_mapping = functools.partial(_apply_eplb_mapping, layer, spec)
        if not config.afd():
            load.start(engine, settings.server or "" if settings.mode == "lane" else None)
        # What follows changes the compiled model, so it must change the key of vLLM's cache too.
        if not (isinstance(layer, LocalLayer) and isinstance(engine.additional_config, dict)):
            return
        engine.additional_config["moeroute"] = [__version__, settings.mode, *sorted(settings.leave)]
        if layer.may_take("gate") and engine.lora_config is None and not config.afd():
            runner._moeroute_spec = spec
        if runner._shared_experts is not None:
            _add_shared_in_step(layer, runner)

    return init


def _wrap_experts() -> None:
    """vLLM imports only the back ends that it considers, and has chosen by a layer's first step."""
    for path, name in [each for each in _unwrapped if each[0] in sys.modules]:
        _unwrapped.remove((path, name))
        module, replacement = sys.modules[path], _IN_A_STEP[path, name]
        parameters = list(inspect.signature(replacement).parameters)[3:]
        if "more" in parameters:
            expected = f"{parameters[0]}, ..."
        else:
            found = inspect.signature(getattr(module, name, replacement)).parameters
            expected = ", ".join(parameters[: len(found)])
        if reason := signature_mismatch(module, name, expected):
            LOG.warning("moeroute leaves a stage, as it does not fit this vLLM: %s", reason)
        else:
            stock = getattr(module, name)
            wrapper = functools.partial(running.in_a_step(replacement), stock)
            setattr(module, name, functools.update_wrapper(wrapper, stock))


def why_unfit() -> str:
    return signature_mismatch(
        MoERunner, "_forward_impl", "self, hidden_states, router_logits, ..."
    ) or signature_mismatch(
        BaseRouter,
        "_compute_routing",
        "self, hidden_states, router_logits, indices_type, input_ids",
    )


def are_installed() -> bool:
    return hasattr(WorkerBase, "moeroute_report")


def install(mode: str) -> None:
    if are_installed():
        return
    # An engine in another process takes a method's name, and no function.
    WorkerBase.moeroute_report, WorkerBase.moeroute_refresh = report, refresh

    if reason := why_unfit():
        LOG.warning("moeroute serves no layer, as it does not fit this vLLM: %s", reason)
        return
    MoERunner.__init__ = _finding_layers(MoERunner.__init__)
    torch.nn.modules.module.register_module_module_registration_hook(_take_models_gate)
    if reason := signature_mismatch(
        MoERunner, "_maybe_apply_routed_scale_to_output", "self, shared_output, fused_output"
    ) or signature_mismatch(moe_runner, "get_layer_from_name", "layer_name"):
        LOG.warning("moeroute leaves a launch, as it does not fit this vLLM: %s", reason)
    else:
        moe_runner.get_layer_from_name = _looking_up(moe_runner.get_layer_from_name)
    load.install()
    _unwrapped[:] = _IN_A_STEP
    _wrap_experts()
    LOG.info("moeroute routes MoE layers in %s mode", mode)
