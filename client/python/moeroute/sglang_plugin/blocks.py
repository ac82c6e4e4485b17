"""Serves a model's MoE blocks.

The top-k is given to `select_experts` as a routing function. So SGLang itself still masks padding,
maps experts to slots, adds shared experts, and captures and records the routes.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.topk import TopK
from torch import Tensor

from .._api.keywords import Inputs
from .._engine import modes
from .._engine.layer import Layer
from .._engine.logits import LazyLogits
from .._engine.settings import Settings
from .._engine.step import Step
from .config import LOG
from .spec import SglangSpec

_UNHOOKED = ("quantize", "alignment", "combine")


def adopt(model: torch.nn.Module, settings: Settings, prefix: str = "") -> None:
    """Once its weights have loaded."""
    served, others = 0, set()
    for name, block in model.named_modules(prefix=prefix):
        for attribute, child in block.named_children():
            if type(child) is TopK:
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
    spec.rules._moeroute = layer
    for stage in _UNHOOKED:
        layer.note(stage, "moeroute has no hook for it in SGLang")
    if reason := spec.why_not_routed():  # No step may come to tell of it.
        layer.note("topk", reason)
        layer.note("gate", "its top-k is left")
    elif not spec.may_have_gate:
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
    if (layer := vars(topk_config).get("_moeroute")) is None:
        return stock(hidden_states, router_logits, topk_config, **named)
    spec, step, rules = layer.spec, Step(), copy.copy(topk_config)
    if not isinstance(router_logits, LazyLogits):
        spec.sizes = spec.sizes._replace(experts=router_logits.shape[1])
    has_own_bias = named.get("dynamic_expert_bias") is not None
    takes = layer.takes(
        "topk", "each token has its own bias" if has_own_bias else spec.why_unsupported
    )
    compares = takes and layer.settings.mode == "shadow"
    if compares:
        layer.gate(step, hidden_states)
    elif takes:
        rules.use_grouped_topk = False
        rules.custom_routing_function = functools.partial(_route, layer, step)
    elif isinstance(router_logits, LazyLogits):
        router_logits = router_logits.computed
    rules._moeroute_step = layer, step, compares
    output = stock(hidden_states, router_logits, rules, **named)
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
    layer, step, compares = vars(topk_config).get("_moeroute_step", (None, None, False))
    if compares:
        topk = layer.spec.sizes.topk
        theirs = topk_weights[:, :topk].float() / layer.spec.scale(), topk_ids[:, :topk].int()
        inputs: Inputs = {"is_padding": topk_ids[:, 0] < 0}  # Some routers have masked it.
        layer.topk(step, router_logits, inputs, lambda: theirs)
    ids, weights, recorded = stock(
        topk_ids, topk_weights, topk_config, router_logits, *more, **named
    )
    if step:
        step.first_token = 0  # Only now, so that a copy is counted: the experts may change the ids.
        layer.note_ids(step, ids if recorded is None else recorded)
    return ids, weights, recorded
