"""Reads and runs one of transformers' routers in moeroute's terms, for any family."""

import dataclasses
import inspect
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import RouterConfig, ops

RESULTS = ("ids", "logits", "weights", "shared_weights", "probabilities", "dense_weights")


def routing_method(module: nn.Module) -> str:
    """The name of the module's method that chooses experts, if it has one."""
    if hasattr(module, "route_tokens_to_experts"):  # It is given the logits.
        return "route_tokens_to_experts"
    name = type(module).__name__
    chooses = any(hasattr(module, each) for each in ("top_k", "per_expert_scale"))
    return "forward" if chooses and re.search(r"(Router|Gate|Gating)$", name) else ""


def parts_of(module: nn.Module) -> dict[str, nn.Module]:
    """Its children, but for any experts."""
    return {name: each for name, each in module.named_children() if "expert" not in name}


class Inputs(NamedTuple):
    logits: Tensor
    bias: Tensor | None
    expert_scale: Tensor | None
    hashed: Tensor | None  # The ids, in a layer that looks them up.


class Reader:
    """It knows where a router keeps its tensors, and reads them anew at each call.

    So it follows a reload, a move, or an adapter that is put on the gate later.
    """

    def __init__(self, module: nn.Module, config: RouterConfig) -> None:
        self.config, self.method = config, routing_method(module)
        self.takes_logits = self.method != "forward"
        self.parameters = list(inspect.signature(getattr(type(module), self.method)).parameters)[1:]
        linears = (name for name, each in parts_of(module).items() if hasattr(each, "in_features"))
        self.gate_name = "" if hasattr(module, "weight") else next(linears, "")
        self._bias_holder = next(
            (
                name
                for name, each in module.named_modules()
                if hasattr(each, "e_score_correction_bias")
            ),
            None,
        )

    def _logits(self, module: Any, first: Tensor) -> Tensor:
        states = first.flatten(0, -2)
        if self.takes_logits:
            return states
        if hasattr(module, "scalar_root_size"):
            states = module.norm(states) * module.scale * module.scalar_root_size
        gate = getattr(module, self.gate_name) if self.gate_name else module
        weight = gate.weight
        hooked = gate._forward_hooks or gate._forward_pre_hooks or "forward" in vars(gate)
        if gate is not module and (type(gate) is not nn.Linear or hooked):  # Adapted, or quantised.
            logits: Tensor = gate(states.float() if weight.dtype == torch.float32 else states)
            return logits
        states = states if weight.dtype == torch.float32 else states.to(weight.dtype)
        logits = ops.gate(states, weight, getattr(gate, "bias", None))
        return logits

    def inputs(self, module: Any, first: Tensor, second: Tensor | None = None) -> Inputs:
        """From the arguments of its method."""
        logits, scale = self._logits(module, first), getattr(module, "per_expert_scale", None)
        if hasattr(module, "global_scale"):
            scale = module.global_scale.expand(logits.shape[1])
        if self.config.hash_routing and second is not None:  # The tokens.
            return Inputs(logits, None, scale, module.tid2eid[second.flatten()])
        if self._bias_holder is not None:
            second = module.get_submodule(self._bias_holder).e_score_correction_bias
        return Inputs(logits, second, scale, None)

    def route(
        self, inputs: Inputs, ids: Tensor | None = None, **changes: Any
    ) -> tuple[Tensor, Tensor]:
        """The weights and the ids."""
        fields = {
            each.name: getattr(self.config, each.name) for each in dataclasses.fields(self.config)
        }
        del fields["num_experts"], fields["hash_routing"]
        given = inputs.hashed if ids is None else ids
        weights, ids, *_ = ops.route(
            inputs.logits,
            inputs.bias,
            expert_scale=inputs.expert_scale,
            replay_ids=given,
            **fields | changes,
        )
        return weights, ids

    def result(self, name: str, logits: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """One of RESULTS."""
        config, topk = self.config, self.config.topk
        match name:
            case "ids":
                return ids[:, :topk]
            case "weights":
                return weights[:, :topk]
            case "shared_weights":
                return weights[:, topk:]
            case "dense_weights":
                return weights.new_zeros(logits.shape).scatter(1, ids.long(), weights)
        if config.logit_scale != 1:
            logits = logits * config.logit_scale
        if config.logit_softcap:
            logits = config.logit_softcap * torch.tanh(logits / config.logit_softcap)
        return logits[:, : config.num_experts] if name == "logits" else logits.softmax(1)
