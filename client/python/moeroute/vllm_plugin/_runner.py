"""Which stages of a MoE runner's step moeroute takes, and the record of that."""

import dataclasses
import logging
import re
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .._lane import Lane
from .._results import Topk
from . import _gate, _settings, _shadow
from ._alignment import Blocks, Forecast, Prepared, Routed
from ._lanes import Lanes
from ._layer import Layer, can_wait

_LOG = logging.getLogger(_settings.LOGGER)
_SECONDS_BETWEEN_LOGS = 60
_SERVICES: "weakref.WeakValueDictionary[str, Service]" = weakref.WeakValueDictionary()
_STAGES = ("gate", "topk", "alignment")


@dataclasses.dataclass(slots=True)
class Step:
    """One call of a runner."""

    service: "Service"
    router_called: bool = False
    routed: Routed | None = None


class Service:
    """How one layer is served. Only local mode takes more than the top-k."""

    def __init__(self, runner: Any, settings: _settings.Settings) -> None:
        config = get_current_vllm_config()
        number = re.search(r"\.(\d{1,3})\.", runner.layer_name)
        self.name, self.mode, self.settings = runner.layer_name, settings.mode, settings
        self.micro_batches = max(config.parallel_config.num_ubatches, 1)
        self.layer = Layer(
            runner.router, runner.moe_config.num_logical_experts, int(number[1]) if number else None
        )
        self.reasons: dict[str, str] = {}  # By stage: why it is vLLM's, or "" if it is ours.
        self.forecast = Forecast()
        self.lanes: dict[tuple[torch.device, torch.dtype], Lanes] = {}
        self.own_gate = runner.gate  # afd-plugin may take it from the runner.
        self.exchange: tuple[list[Lane], str] = [], ""  # Its lanes, and why they do not route it.
        self.prepared: Prepared | None = None  # For its next step.
        self.on_routed: Callable[[Tensor], None] | None = None  # Given each step's ids.
        self.counts: Tensor | None = None
        self.logged_at = time.monotonic()
        if getattr(config.kernel_config, "monokernel", False) and not _SERVICES:
            _LOG.warning("moeroute may miss decode steps: with --monokernel a model runs its own")
        _SERVICES[self.name] = self
        if not self.layer.has_stock_router:
            self.note("topk", self.layer.obstacle)

    def note(self, stage: str, reason: str = "") -> None:
        if self.reasons.get(stage) == reason:
            return
        if reason and all(each.reasons.get(stage) != reason for each in _SERVICES.values()):
            _LOG.warning(
                "moeroute leaves the %s of %s, and of layers like it, to vLLM: %s",
                stage,
                self.name,
                reason,
            )
        self.reasons[stage] = reason

    def _topk_obstacle(self, runner: Any) -> str:
        if self.layer.obstacle:
            return self.layer.obstacle
        if runner.router is not self.layer.router:
            return "its router was replaced after it was built"
        # The experts' kernel is chosen only once the weights have loaded.
        if runner.routed_experts.quant_method.is_monolithic:
            return "its MoE back end routes inside its own kernel"
        return ""

    def takes_gate(self, runner: Any) -> bool:
        """Whether the runner is to call `gate` in place of its own."""
        if self.mode != "local":
            return False
        if runner.gate is None:
            reason = "the model computes its logits itself"
        elif type(runner)._forward_impl is not MoERunner._forward_impl:
            reason = f"its runner, a {type(runner).__name__}, has a step of its own"
        elif runner._fse_fuse_gate:
            reason = "its gate is fused with that of its shared experts"
        elif self._topk_obstacle(runner):
            reason = "its logits go to a top-k of vLLM's"
        else:
            return True
        self.note("gate", reason)
        return False

    def why_not_ahead(self, runner: Any, dtype: torch.dtype) -> str:
        """Why its routes cannot be `prepared`, if so. `dtype` is that of its hidden states."""
        if reason := self._topk_obstacle(runner):
            return reason
        if runner.do_naive_dispatch_combine or runner.moe_config.pcp_size > 1:
            return "its ranks exchange their logits before they route"
        if runner.gate is None:
            return ""
        if not self.takes_gate(runner):
            return self.reasons["gate"]
        logits = _gate.put_off(runner.gate, torch.empty(0, runner.gate.input_size, dtype=dtype))
        return logits if isinstance(logits, str) else ""

    def gate(self, stock: Any, hidden_states: Tensor) -> Any:
        logits = _gate.put_off(stock, hidden_states)
        if isinstance(logits, str):
            self.note("gate", logits)
            return stock(hidden_states)
        self.note("gate")
        return logits, None

    def route(
        self,
        step: Step | None,
        logits: Tensor,
        input_ids: Tensor | None,
        stock: Callable[[], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """`step` is None where a model calls the router itself."""
        layer = self.layer
        self.note("topk", layer.obstacle)
        if step:
            step.router_called = True
        if layer.obstacle:
            return stock()
        shape = _gate.shape(logits)
        inputs = layer.inputs(shape[0], input_ids)

        prepared, self.prepared = self.prepared, None
        if prepared and step:
            step.routed = Routed(shape, prepared.ids, prepared.blocks, prepared.alignment)
            return prepared.weights, prepared.ids
        if self.mode == "local" and step and not layer.config().hash_routing:
            blocks = self.forecast.blocks(shape)
            with torch.inference_mode(False):  # For `Routed`.
                weights, ids, *alignment = layer.route(logits, inputs, blocks)
            step.routed = Routed(shape, ids, blocks, tuple(alignment))
            return weights, ids
        if self.mode == "lane" and (routes := self._lanes_for(logits).route(layer, logits, inputs)):
            return routes.weights, routes.ids
        ours = Topk(*layer.route(logits, inputs)[:2])
        if self.mode == "lane":
            self._lanes_for(logits).count(layer, ours.ids)
        if self.mode != "shadow":
            return ours
        theirs = stock()
        self.compare(layer, logits, ours, theirs)
        return theirs

    def align(self, step: Step, ids: Tensor, blocks: Blocks) -> tuple[Tensor, ...]:
        self.note("alignment")
        return (step.routed and step.routed.alignment(ids, blocks)) or blocks.align(ids)

    def finish(self, runner: Any, step: Step) -> None:
        if not step.router_called:
            self.note("topk", self._topk_obstacle(runner) or "its runner did not call its router")
        if step.routed:
            self.forecast.learn(step.routed)
            if self.on_routed:
                self.on_routed(step.routed.ids)
        if self.mode == "local" and "alignment" not in self.reasons:
            method = runner.routed_experts.quant_method
            experts = method.moe_kernel.fused_experts if method.moe_kernel else method
            self.note(
                "alignment",
                f"its experts ({type(experts).__name__}) have not asked for a Triton alignment",
            )

    def _lanes_for(self, logits: Tensor) -> Lanes:
        """The first layer to run makes them for all the others. The weights have loaded by then."""
        key = (logits.device, logits.dtype)
        if key not in self.lanes:
            others = [each for each in _SERVICES.values() if each is not self]
            sharing = [
                each
                for each in (self, *others)
                if each.mode == "lane" and key not in each.lanes and not each.layer.obstacle
            ]
            lanes = Lanes([each.layer for each in sharing], self.settings, self.micro_batches)
            for each in sharing:
                each.lanes[key] = lanes
        return self.lanes[key]

    def compare(
        self, layer: Layer, logits: Tensor, ours: Topk, theirs: tuple[Tensor, Tensor]
    ) -> None:
        if self.counts is None:
            with torch.inference_mode(False):
                self.counts = logits.new_zeros(len(_shadow.KINDS), dtype=torch.int64)
        _shadow.classify(layer.config(), logits, layer.bias(), ours, *theirs, self.counts)
        if time.monotonic() - self.logged_at > _SECONDS_BETWEEN_LOGS and can_wait(logits):
            self.logged_at = time.monotonic()
            _LOG.info("moeroute in the shadow of %s: %s", self.name, self.report())

    def report(self) -> dict[str, Any]:
        entry: dict[str, Any] = {}
        if reason := self.reasons.get("topk"):
            entry["not_served"] = reason
        if self.mode == "local":
            reasons = {each: self.reasons.get(each, "no step has reached it") for each in _STAGES}
            entry["taken"] = [stage for stage, reason in reasons.items() if not reason]
            entry["left"] = {stage: reason for stage, reason in reasons.items() if reason}
        if self.counts is not None:
            entry.update(zip(_shadow.KINDS, self.counts.tolist(), strict=True))
        for lanes in self.lanes.values():
            totals = entry.setdefault("lanes", {})
            for name, count in lanes.counts().items():
                totals[name] = totals.get(name, 0) + count
            if reason := lanes.why_local(self.layer):
                entry["why_local"] = reason
        exchanges, reason = self.exchange
        if stats := [lane.stats() for lane in exchanges]:
            kinds = ("served", "in_line", "fallbacks")
            entry["lanes"] = {kind: sum(getattr(each, kind) for each in stats) for kind in kinds}
        if reason:
            entry["why_local"] = reason
        return entry


def services() -> list[Service]:
    return list(_SERVICES.values())


def report() -> dict[str, dict[str, Any]]:
    return {name: service.report() for name, service in _SERVICES.items()}
