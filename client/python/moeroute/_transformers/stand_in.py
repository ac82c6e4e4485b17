"""What takes the place of one of transformers' routers.

transformers has no hook that runs in place of a module, so the module's method is replaced. Its
routers differ from family to family and release to release, so each is tried first. That shows in
what order and dtypes it returns its results, and whether it leaves their scale to its caller.
"""

import dataclasses
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from .. import Router, RouterConfig, ops

_TRIED_TOKENS = 64


class Unfit(Exception):
    """Says why there can be no stand-in for a router."""


def routing_method(module: nn.Module) -> str:
    """The name of the module's method that chooses experts, if it has one."""
    if hasattr(module, "route_tokens_to_experts"):  # It is given the logits.
        return "route_tokens_to_experts"
    name = type(module).__name__
    chooses = any(hasattr(module, each) for each in ("top_k", "per_expert_scale"))
    return "forward" if chooses and re.search(r"(Router|Gate|Gating)$", name) else ""


class StandIn:
    """Reads the module's tensors anew at each call, so it follows a reload or a move."""

    def __init__(
        self, module: Any, config: RouterConfig, router: Router | None, layer: int | None
    ) -> None:
        self._module, self._config, self._layer = module, config, layer
        self._method = routing_method(module)
        self._router: Router | None = None
        if self._method in vars(module):
            raise Unfit("something has replaced its method already, as `use` or offloading does")
        self._parameters = list(inspect.signature(getattr(module, self._method)).parameters)
        self._takes_logits = self._method != "forward"
        linears = [each for each in module.children() if isinstance(each, nn.Linear)]
        self._gate = module if hasattr(module, "weight") or not linears else linears[0]
        self._bias_holder = next(
            (each for each in module.modules() if hasattr(each, "e_score_correction_bias")), None
        )
        self._results: list[tuple[str, torch.dtype | None]] = []  # None for the input's dtype.
        try:
            with torch.no_grad():
                self._fit()
        except (AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise Unfit(f"it is not built as those that moeroute knows ({error})") from error
        self._router = router

    def install(self) -> None:
        setattr(self._module, self._method, self)

    def remove(self) -> None:
        if vars(self._module).get(self._method) is self:
            delattr(self._module, self._method)

    def __call__(self, *given: Any, **named: Any) -> tuple[Tensor, ...]:
        arguments = dict(zip(self._parameters, given, strict=False)) | named
        first = arguments.pop(self._parameters[-1 if self._takes_logits else 0])
        results = self._route(first, *([] if self._takes_logits else arguments.values()))
        return tuple(
            self._result(name, *results).to(dtype or first.dtype) for name, dtype in self._results
        )

    def _logits(self, first: Tensor) -> Tensor:
        module, states = self._module, first.flatten(0, -2)
        if self._takes_logits:
            return states
        if hasattr(module, "scalar_root_size"):
            states = module.norm(states) * module.scale * module.scalar_root_size
        weight = self._gate.weight
        if self._gate is not module and type(self._gate) is not nn.Linear:  # Quantised, perhaps.
            logits: Tensor = self._gate(states)
        else:
            states = states if weight.dtype == torch.float32 else states.to(weight.dtype)
            logits = ops.gate(states, weight, getattr(self._gate, "bias", None))
        if cap := getattr(module, "router_logit_softcapping", 0):
            return cap * torch.tanh(logits / cap)
        return logits * module.output_multiplier if hasattr(module, "output_multiplier") else logits

    def _route(self, first: Tensor, second: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        module, config, logits = self._module, self._config, self._logits(first)
        bias = getattr(self._bias_holder, "e_score_correction_bias", second)
        scale = getattr(module, "per_expert_scale", None)
        if hasattr(module, "global_scale"):
            scale = module.global_scale.expand(logits.shape[1])
        fields = dict(vars(config))
        del fields["num_experts"], fields["hash_routing"]
        ids = None
        if config.hash_routing and second is not None:  # The tokens.
            bias, ids = None, module.tid2eid[second.flatten()]
        if self._router is not None:
            replay = dataclasses.replace(config, hash_routing=False)
            routes = self._router.route(
                replay, logits, bias, expert_scale=scale, replay_ids=ids, layer=self._layer
            )
            if not torch.is_grad_enabled():
                return logits, routes.weights, routes.ids
            ids = routes.ids[:, : config.topk]  # A server gives no gradient.
        weights, ids, *_ = ops.route(logits, bias, expert_scale=scale, replay_ids=ids, **fields)
        return logits, weights, ids

    def _result(self, name: str, logits: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        experts, topk = self._config.num_experts, self._config.topk
        match name:
            case "ids":
                return ids[:, :topk]
            case "weights":
                return weights[:, :topk]
            case "shared_weights":
                return weights[:, topk:]
            case "logits":
                return logits[:, :experts]
            case "probabilities":
                return logits.softmax(1)
            case _:
                return weights.new_zeros(logits.shape).scatter(1, ids.long(), weights)

    def _trial(self) -> list[Tensor]:
        """Arguments for the method, drawn without disturbing the caller's random numbers."""
        random = torch.Generator().manual_seed(0)
        like = next(self._gate.parameters())
        experts = self._config.num_experts
        width = experts if self._takes_logits else like.shape[1]
        # Wide enough that few logits are tied, whatever the weights.
        spread = 1 if self._takes_logits else 1 / float(like.float().norm(dim=1).mean() + 1e-9)
        first = (torch.randn(_TRIED_TOKENS, width, generator=random) * spread).to(like)
        if self._takes_logits:
            return [first] * len(self._parameters)
        if "input_ids" in self._parameters:
            tokens = torch.arange(_TRIED_TOKENS, device=like.device)
            return [first, tokens % len(self._module.tid2eid)]
        if not self._parameters[-1].endswith("bias"):
            return [first]
        bias = torch.randn(experts, generator=random).to(like.device) / 10
        # One that has a gate as a module of its own wants a batch dimension.
        states = first if self._gate is self._module else first[None]
        return [states, bias * getattr(self._module, "use_expert_bias", True)]

    def _fit(self) -> None:
        arguments, training = self._trial(), self._module.training
        try:
            self._module.training = False
            theirs = getattr(self._module, self._method)(*(each.clone() for each in arguments))
        finally:
            self._module.training = training
        their_ids = next((each for each in theirs if not each.is_floating_point()), None)
        config = self._config
        for scale in (config.routed_scaling_factor, 1.0, 1 / config.topk):
            self._config = dataclasses.replace(config, routed_scaling_factor=scale)
            ours = self._route(*arguments[: 1 if self._takes_logits else None])
            names = [self._name_of(each, their_ids, ours) for each in theirs]
            if all(names) and {"weights", "dense_weights"} & set(names):
                dtypes = [
                    None if each.dtype == arguments[0].dtype else each.dtype for each in theirs
                ]
                self._results = list(zip(names, dtypes, strict=True))
                return
        raise Unfit("its results are not those that its config describes")

    def _name_of(
        self, theirs: Tensor, their_ids: Tensor | None, ours: tuple[Tensor, Tensor, Tensor]
    ) -> str:
        """Which of our results it is, if any. Where they round to 16 bits, many rows differ."""
        our_ids = self._result("ids", *ours)
        for name in (
            "ids",
            "logits",
            "weights",
            "shared_weights",
            "probabilities",
            "dense_weights",
        ):
            if name == "dense_weights" and their_ids is not None:
                continue
            mine, other = self._result(name, *ours), theirs
            if mine.shape != other.shape or mine.is_floating_point() != other.is_floating_point():
                continue
            if name in ("ids", "weights") and their_ids is not None:
                mine, other = (
                    mine.gather(1, our_ids.argsort()),
                    other.gather(1, their_ids.argsort()),
                )
            tolerance = 0 if name == "ids" else 0.03 * mine.abs().amax(1, keepdim=True)
            if ((mine - other).abs() <= tolerance).all(1).float().mean() > 0.25:
                return name
        return ""
