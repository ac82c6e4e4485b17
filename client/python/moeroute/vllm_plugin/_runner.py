"""Puts moeroute behind the routers of vLLM's MoE layers, by registering a MoERunner."""

import dataclasses
import re
import time
import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from .._results import Topk
from . import _shadow
from ._lanes import Lanes
from ._layer import Layer, can_wait

_LOG = init_logger("vllm.plugins.moeroute")  # vLLM shows only loggers below its own.
_SECONDS_BETWEEN_LOGS = 60
_SERVICES: "weakref.WeakValueDictionary[str, Service]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class Service:
    """How one layer is served."""

    name: str
    mode: str
    micro_batches: int
    layer: Layer | None = None
    not_served: str = ""
    lanes: dict[tuple[torch.device, torch.dtype], Lanes] = dataclasses.field(default_factory=dict)
    counts: Tensor | None = None
    logged_at: float = dataclasses.field(default_factory=time.monotonic)

    def give_up(self, reason: str) -> None:
        if reason and not self.not_served:
            self.not_served = reason
            _LOG.warning("moeroute does not serve %s: %s", self.name, reason)

    def route(self, layer: Layer, logits: Tensor, input_ids: Tensor | None) -> Topk:
        inputs = layer.inputs(len(logits), input_ids)
        if self.mode == "lane":
            routes = self._lanes_for(logits).route(layer, dbo_current_ubatch_id(), logits, inputs)
            if routes is not None:
                return Topk(routes.weights, routes.ids)
        return layer.route(logits, inputs)

    def _lanes_for(self, logits: Tensor) -> Lanes:
        """The first layer to run opens them for all the others. The weights have loaded by then."""
        key = (logits.device, logits.dtype)
        if key not in self.lanes:
            others = [
                each for each in _SERVICES.values() if each is not self and key not in each.lanes
            ]
            layers = {
                each: each.layer for each in (self, *others) if each.layer and not each.not_served
            }
            lanes = Lanes(list(layers.values()), logits, self.micro_batches)
            for each in layers:
                each.lanes[key] = lanes
        return self.lanes[key]

    def compare(
        self, layer: Layer, logits: Tensor, ours: Topk, theirs: tuple[Tensor, Tensor]
    ) -> None:
        if self.counts is None:
            with torch.inference_mode(False):
                self.counts = logits.new_zeros(len(_shadow.KINDS), dtype=torch.int64)
        self.counts += _shadow.classify(layer.config(), logits, layer.bias(), ours, *theirs)
        if time.monotonic() - self.logged_at > _SECONDS_BETWEEN_LOGS and can_wait(logits):
            self.logged_at = time.monotonic()
            _LOG.info("moeroute in the shadow of %s: %s", self.name, self.report())

    def report(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"not_served": self.not_served} if self.not_served else {}
        if self.counts is not None:
            entry.update(zip(_shadow.KINDS, self.counts.tolist(), strict=True))
        for lanes in self.lanes.values():
            entry["lanes"] = lanes.counts()
        return entry


class _Served:
    """Comes before a stock router's class. That still does capture, EPLB and the ids' dtype."""

    moeroute: Service

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        def stock() -> tuple[Tensor, Tensor]:
            parent: Any = super(_Served, self)
            weights, ids = parent._compute_routing(
                hidden_states, router_logits, indices_type, input_ids=input_ids
            )
            return weights, ids

        service, layer = self.moeroute, self.moeroute.layer
        service.give_up(layer.obstacle() if layer else "")
        if layer is None or service.not_served:
            return stock()
        ours = service.route(layer, router_logits, input_ids)
        if service.mode != "shadow":
            return ours
        theirs = stock()
        service.compare(layer, router_logits, ours, theirs)
        return theirs


# By exact class: a subclass may route in any way.
_SERVED = {
    stock: type(f"Moeroute{stock.__name__}", (_Served, stock), {})
    for stock in (GroupedTopKRouter, FusedTopKRouter, FusedTopKBiasRouter)
}


class MoerouteRunner(MoERunner):
    mode = "local"
    router: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        micro_batches = max(get_current_vllm_config().parallel_config.num_ubatches, 1)
        self.moeroute = _SERVICES[self.layer_name] = Service(
            self.layer_name, self.mode, micro_batches
        )
        if served := _SERVED.get(type(self.router)):
            router: Any = object.__new__(served)
            vars(router).update(vars(self.router), moeroute=self.moeroute)
            number = re.search(r"\.(\d{1,3})\.", self.layer_name)
            self.moeroute.layer = Layer(
                router, self.moe_config.num_logical_experts, int(number[1]) if number else None
            )
            self.router = router
        else:
            self.moeroute.give_up(f"its router is a {type(self.router).__name__}")

    def _forward_impl(self, *arguments: Any, **options: Any) -> Any:
        # The experts' kernel is chosen only once the weights have loaded.
        if self.routed_experts.quant_method.is_monolithic:
            self.moeroute.give_up("its MoE back end routes inside its own kernel")
        return super()._forward_impl(*arguments, **options)


def register(mode: str) -> None:
    MoerouteRunner.mode = mode
    holder = op_registry_oot.get("MoERunner")
    if holder is None:
        MoERunner.register_oot(MoerouteRunner, name="MoERunner")
        _LOG.info("moeroute routes MoE layers in %s mode", mode)
    elif holder is not MoerouteRunner:
        _LOG.warning("moeroute serves no layer: %s has replaced MoERunner", holder.__module__)


def report() -> dict[str, dict[str, Any]]:
    return {name: service.report() for name, service in _SERVICES.items()}
