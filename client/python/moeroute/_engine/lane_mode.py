"""Lane mode: the top-k in a server. A model's layers share a lane for each micro-batch."""

import contextlib
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import torch
from torch import Tensor

from .. import Lane, Plan, Router, Routes, connect
from .._api.keywords import Inputs
from .layer import Layer, Stock
from .settings import Settings
from .spec import LayerSpec
from .step import Step

UNCOUNTED = -2  # As a plan's layer. A server could not tell requests from warm-up and padding.
_FIRST_WAIT_SECONDS = 2.0  # So that a server that is there gets into the graphs.
_CALL_SECONDS = 5.0
_RETRY_SECONDS = 2.0


class Lanes:
    """They open at the first eager step after the server has answered.

    A thread only connects. Opening allocates on the GPU, which could spoil another's capture.
    """

    def __init__(self, layers: Sequence[LayerSpec], settings: Settings) -> None:
        """For logits of one dtype and device. The first of the layers is the first to run."""
        self._layers, self._settings, self._engine = layers, settings, layers[0].engine
        self._plans: dict[LayerSpec, Plan] = {}
        self._refused: dict[LayerSpec, str] = {}
        self.open: list[Lane] = []
        self._why_closed = "no eager step has run"
        self._connecting: futures.Future[Router] | None = None
        self._first_wait, self._retry_at = _FIRST_WAIT_SECONDS, 0.0

    def _try_to_open(self, logits: Tensor) -> None:
        if self._connecting is None:
            if time.monotonic() < self._retry_at:
                return
            pool = futures.ThreadPoolExecutor(1, "moeroute-connect")
            self._connecting = pool.submit(connect, self._settings.server, timeout=_CALL_SECONDS)
            pool.shutdown(wait=False)
        if self._first_wait:
            futures.wait([self._connecting], self._first_wait)
            self._first_wait = 0
            if not self._connecting.done():
                self._stay_closed("the server has not answered")
        if not self._connecting.done():
            return
        connected, self._connecting = self._connecting, None
        try:
            self._open(connected.result(), logits)
        except (OSError, RuntimeError, ValueError) as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._stay_closed(str(error))

    def _stay_closed(self, reason: str) -> None:
        if reason != self._why_closed:
            self._why_closed = reason
            self._engine.log.warning(
                "moeroute routes locally until it has a lane, and for good in the graphs that are "
                "captured until then: %s",
                reason,
            )

    def _open(self, router: Router, logits: Tensor) -> None:
        plans, refused = {}, {}
        for layer in self._layers:
            try:
                plans[layer] = router.plan(
                    layer.config,
                    layer.bias(),
                    dtype=logits.dtype,
                    layer=UNCOUNTED,
                    **layer.tables(),
                )
            except ValueError as error:
                refused[layer] = f"its plan was refused: {error}"
        if not plans:
            raise ValueError(refused[self._layers[0]])
        self.open = [
            router.lane(
                list(plans.values()),
                max_tokens=self._settings.lane_tokens,
                device=logits.device,
                timeout_ms=self._settings.timeout_ms,
            )
            for _ in range(self._layers[0].micro_batches)
        ]
        self._plans, self._refused, self._why_closed = plans, refused, ""
        self._uploaded = self._constants()
        self._engine.log.info("moeroute has opened a lane for %d layers", len(plans))
        for layer, reason in refused.items():
            self._engine.log.warning("moeroute routes layer %s locally: %s", layer.number, reason)

    def _constants(self) -> Tensor:
        """The bits of all of them."""
        tensors = [
            each for layer in self._plans for each in (layer.bias(), *layer.tables().values())
        ]
        parts = [each.flatten().view(torch.uint8) for each in tensors if isinstance(each, Tensor)]
        if not parts:
            return torch.empty(0, device="cpu")
        return torch.cat([each.to(parts[0].device) for each in parts])

    def refresh(self) -> None:
        if not self.open:
            return
        # An engine tells a plugin nothing of a reload, and copies in a way that leaves no trace.
        constants = self._constants()
        if constants.is_cuda:
            torch.cuda.current_stream().synchronize()
        if torch.equal(constants, self._uploaded):
            return
        for layer, plan in self._plans.items():
            with contextlib.suppress(TimeoutError):  # The lane routes locally meanwhile.
                plan.update(bias=layer.bias(), **layer.tables())
        self._uploaded = constants

    def route(self, layer: LayerSpec, logits: Tensor, inputs: Inputs) -> Routes | None:
        """None for a step that must be routed locally."""
        if self.is_first(layer) and self._engine.can_wait(logits):
            if self.open:
                self.refresh()
            else:
                self._try_to_open(logits)
        plan = self._plans.get(layer)
        if plan is None or len(logits) > self._settings.lane_tokens:
            return None
        # A plan has copies, which a graph's replays could not check against a reload.
        if self._engine.is_capturing(logits) and (layer.bias() is not None or layer.tables()):
            return None
        lane: Lane = self.open[self._engine.micro_batch()]
        return lane.route(plan, logits, **inputs)

    def why_local(self, layer: LayerSpec) -> str:
        return self._why_closed or self._refused.get(layer, "")

    def is_first(self, layer: LayerSpec) -> bool:
        return layer is self._layers[0]


class LaneLayer(Layer):
    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self._lanes: dict[tuple[torch.device, torch.dtype], Lanes] = {}

    def _lanes_for(self, logits: Tensor) -> Lanes:
        """The first layer to run makes them for all the others. The weights have loaded by then."""
        key = (logits.device, logits.dtype)
        if key not in self._lanes:
            sharing = [
                each
                for each in dict.fromkeys((self, *self.by_name.values()))
                if isinstance(each, LaneLayer)
                and key not in each._lanes
                and not each.spec.why_unsupported
            ]
            lanes = Lanes([each.spec for each in sharing], self.settings)
            for each in sharing:
                each._lanes[key] = lanes
        return self._lanes[key]

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        lanes = self._lanes_for(logits)
        if routes := lanes.route(self.spec, logits, inputs):
            return routes.weights, routes.ids
        return super()._topk(step, logits, inputs, stock)

    def refresh(self) -> None:
        for lanes in self._lanes.values():
            if lanes.is_first(self.spec):
                lanes.refresh()

    def report(self) -> dict[str, Any]:
        entry = super().report()
        if self._lanes:
            every = [lane for lanes in self._lanes.values() for lane in lanes.open]
            entry["lanes"] = total_stats(every, "served", "fallbacks")
        for lanes in self._lanes.values():
            if reason := lanes.why_local(self.spec):
                entry["why_local"] = reason
        return entry


def total_stats(lanes: Sequence[Lane], *names: str) -> dict[str, int]:
    stats = [lane.stats() for lane in lanes]
    return {name: sum(getattr(each, name) for each in stats) for name in names}
