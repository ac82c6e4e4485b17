"""Serves a model's MoE blocks.

The top-k is given to `select_experts` as a routing function. So SGLang itself still masks padding,
maps experts to slots, and captures and records the routes.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe import topk as routers
from torch import Tensor

from .._api.keywords import Inputs
from .._engine import modes, running
from .._engine.layer import Layer
from .._engine.logits import LazyLogits
from .._engine.settings import Settings
from .._engine.step import Step
from . import marlin
from .config import LOG
from .spec import SglangSpec, SglangStep


def adopt(model: torch.nn.Module, settings: Settings, prefix: str = "") -> None:
    """Once its weights have loaded."""
    served, others = 0, set()
    for name, block in model.named_modules(prefix=prefix):
        for attribute, child in block.named_children():
            if type(child) is routers.TopK:
                own = name if attribute == "topk" else f"{name}.{attribute}"
                _serve(SglangSpec(own, block, child), settings)
                served += 1
            elif attribute == "topk":
                others.add(type(child).__name__)
    if others:
        LOG.warning(
            "moeroute leaves to SGLang the layers that have a %s", " or ".join(sorted(others))
        )
    elif not served:
        LOG.warning("moeroute serves no layer of %s: none has a TopK", type(model).__name__)


@functools.cache
def warn_of_unreached() -> None:
    """Once, after a step."""
    for layer in Layer.by_name.values():
        if layer.spec.is_counted and "topk" not in layer.reasons:
            layer.note("topk", "SGLang has run a step without its select_experts")


def _serve(spec: SglangSpec, settings: Settings) -> None:
    layer = modes.layer_for(spec, settings)
    waiting: list[SglangStep] = []  # The step that has been routed, until its experts run.
    spec.rules._moeroute = layer, waiting
    if reason := spec.why_experts_unserved():
        for stage in ("quantize", "alignment", "combine"):
            layer.note(stage, reason)
    elif "combine" in layer.stages:
        experts = spec.block.experts
        experts.run_moe_core = functools.partial(_experts, layer, waiting, experts.run_moe_core)
    if reason := spec.why_not_routed():  # No step may come to tell of it.
        layer.note("topk", reason)
        layer.note("gate", "its top-k is left")
    elif not spec.is_known:
        layer.note("gate", str(spec.gate()))
    elif settings.mode == "local":
        gate: Any = spec.gate_module
        gate.forward = functools.partial(_gate, layer, gate.forward, hasattr(gate, "skip_bias_add"))


def _gate(
    layer: Layer,
    stock: Callable[..., Any],
    is_linear: bool,
    states: Tensor,
    *more: Any,
    **named: Any,
) -> Any:
    if (logits := layer.gate(Step(), states)) is None:
        return stock(states, *more, **named)
    return (logits, None) if is_linear else logits


def select_experts(
    stock: Callable[..., Any],
    hidden_states: Tensor,
    router_logits: Tensor,
    topk_config: Any,
    **named: Any,
) -> Any:
    if "_moeroute" not in vars(topk_config):
        return stock(hidden_states, router_logits, topk_config, **named)
    layer, waiting = topk_config._moeroute
    if waiting:  # They did not come: LoRA, for one, runs the experts itself.
        layer.note_unreached(layer.spec.experts_name)
        layer.finish(waiting.pop())
    spec, step, rules = layer.spec, SglangStep(), copy.copy(topk_config)
    spec.sizes = spec.sizes._replace(experts=router_logits.shape[1])
    has_own_bias = named.get("dynamic_expert_bias") is not None
    takes = layer.takes(
        "topk", "each token has its own bias" if has_own_bias else spec.why_unsupported
    )
    step.compares = takes and layer.settings.mode == "shadow"
    if step.compares:
        layer.gate(step, hidden_states)
    elif takes:
        step.options = spec.shared_experts()
        rules.use_grouped_topk = rules.apply_routed_scaling_factor_on_output = False
        rules.custom_routing_function = functools.partial(_route, layer, step)
    elif isinstance(router_logits, LazyLogits):
        router_logits = router_logits.computed
    rules._moeroute_step = layer, step
    meanwhile = marlin.padding_meanwhile(spec, step, hidden_states)
    with meanwhile if takes and not step.compares else contextlib.nullcontext():
        output = stock(hidden_states, router_logits, rules, **named)
    layer.record_load(step)
    if "run_moe_core" in vars(getattr(spec.block, "experts", spec)):
        waiting.append(step)
    else:
        layer.finish(step)
    return output


def _route(layer: Layer, step: Step, gating_output: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    def stock() -> tuple[Tensor, Tensor]:
        raise AssertionError("the layer has said that it takes the top-k")

    return layer.topk(step, gating_output, {}, stock)


def post_process(
    stock: Callable[..., Any],
    topk_ids: Tensor,
    topk_weights: Tensor,
    topk_config: Any,
    router_logits: Tensor,
    *more: Any,
    **named: Any,
) -> Any:
    """It gets the routers' logical ids, and gives the slots."""
    if "_moeroute_step" not in vars(topk_config):
        return stock(topk_ids, topk_weights, topk_config, router_logits, *more, **named)
    layer, step = topk_config._moeroute_step
    rules, topk = layer.spec.rules, layer.spec.sizes.topk
    if step.compares:
        theirs = topk_weights[:, :topk].float(), topk_ids[:, :topk].int()
        inputs: Inputs = {"is_padding": topk_ids[:, 0] < 0}  # Some routers have masked it.
        layer.topk(step, router_logits, inputs, lambda: theirs)
    is_masked = any(named[each] is not None for each in ("num_token_non_padded", "dp_real_rows"))
    is_mapped = named["expert_location_dispatch_info"] is not None
    if step.options and not (is_masked or is_mapped or rules.fused_shared_experts_scaling_factor):
        # SGLang would take the shared experts' routes off, and copy the two parts together again.
        routers.capture_routed_experts_if_allowed(rules, named["layer_id"], topk_ids)
        ids, weights, recorded = topk_ids, topk_weights, topk_ids[:, :topk]
    else:
        ids, weights, recorded = stock(topk_ids, topk_weights, rules, router_logits, **named)
    if not is_masked and layer.spec.is_known:
        step.valid_ids = ids
    elif step.routed:
        torch.autograd.graph.increment_version(topk_ids)  # A kernel may change them in place.
    step.first_token = 0  # Only now, so that a copy is counted: the experts may change the ids.
    layer.note_ids(step, ids if recorded is None else recorded)
    return ids, weights, recorded


def _experts(
    layer: Layer, waiting: list[SglangStep], stock: Callable[..., Any], dispatch_output: Any
) -> Any:
    assert isinstance(layer.spec, SglangSpec)
    step = waiting.pop() if waiting else SglangStep()
    step.experts_input = dispatch_output.hidden_states
    step.local_experts = layer.spec.block.experts.num_local_experts
    if step.padded and step.padded[0] is step.experts_input:
        dispatch_output = dispatch_output._replace(hidden_states=step.padded[1])
    with running.step_of(layer, step):
        output = stock(dispatch_output)
    layer.note_unreached(layer.spec.experts_name)
    layer.finish(step)
    return output
