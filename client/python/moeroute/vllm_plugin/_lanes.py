"""Lanes that a model's layers share: one for each micro-batch."""

import contextlib
import logging
import time
import weakref
from collections.abc import Sequence
from concurrent import futures

import torch
from torch import Tensor
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from .. import Lane, Plan, Router, Routes, connect
from .._stages import Inputs
from . import _settings
from ._layer import Layer, can_wait

_LOG = logging.getLogger(_settings.LOGGER)
_ALL: "weakref.WeakSet[Lanes]" = weakref.WeakSet()
_FIRST_WAIT_SECONDS = 2.0  # So that a server that is there gets into the graphs.
_CALL_SECONDS = 5.0
_RETRY_SECONDS = 2.0


class Lanes:
    """They open at the first eager step after the server has answered.

    A thread only connects. Opening allocates on the GPU, which could spoil another's capture.
    """

    def __init__(
        self, layers: Sequence[Layer], settings: _settings.Settings, micro_batches: int
    ) -> None:
        """For logits of one dtype and device. The first of the layers is the first to run."""
        self._layers, self._settings, self._micro_batches = layers, settings, micro_batches
        self._plans: dict[Layer, Plan] = {}
        self._refused: dict[Layer, str] = {}
        self._lanes: list[Lane] = []
        self._why_closed = "no eager step has run"
        self._connecting: futures.Future[Router] | None = None
        self._patience, self._retry_at = _FIRST_WAIT_SECONDS, 0.0
        _ALL.add(self)

    def _try_to_open(self, logits: Tensor) -> None:
        if self._connecting is None:
            if time.monotonic() < self._retry_at:
                return
            pool = futures.ThreadPoolExecutor(1, "moeroute-connect")
            self._connecting = pool.submit(connect, self._settings.server, timeout=_CALL_SECONDS)
            pool.shutdown(wait=False)
        if self._patience:
            futures.wait([self._connecting], self._patience)
            self._patience = 0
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
            _LOG.warning(
                "moeroute routes locally until it has a lane, and for good in the graphs that are "
                "captured until then: %s",
                reason,
            )

    def _open(self, router: Router, logits: Tensor) -> None:
        plans, refused = {}, {}
        for layer in self._layers:
            try:
                plans[layer] = router.plan(
                    layer.config(),
                    layer.bias(),
                    dtype=logits.dtype,
                    layer=layer.number,
                    **layer.tables(),
                )
            except ValueError as error:
                refused[layer] = f"its plan was refused: {error}"
        if not plans:
            raise ValueError(refused[self._layers[0]])
        self._lanes = [
            router.lane(
                list(plans.values()),
                max_tokens=self._settings.lane_tokens,
                device=logits.device,
                timeout_ms=self._settings.timeout_ms,
            )
            for _ in range(self._micro_batches)
        ]
        self._plans, self._refused, self._why_closed = plans, refused, ""
        self._uploaded = self._constants()
        _LOG.info("moeroute has opened a lane for %d layers", len(plans))
        for layer, reason in refused.items():
            _LOG.warning("moeroute routes layer %s locally: %s", layer.number, reason)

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
        if not self._lanes:
            return
        # vLLM tells a plugin nothing of a reload, and copies in a way that leaves no trace.
        constants = self._constants()
        if constants.is_cuda:
            torch.cuda.current_stream().synchronize()
        if torch.equal(constants, self._uploaded):
            return
        for layer, plan in self._plans.items():
            with contextlib.suppress(TimeoutError):  # The lane routes locally meanwhile.
                plan.update(bias=layer.bias(), **layer.tables())
        self._uploaded = constants

    def route(self, layer: Layer, logits: Tensor, inputs: Inputs) -> Routes | None:
        """None for a step that must be routed locally."""
        if layer is self._layers[0] and can_wait(logits):
            if self._lanes:
                self.refresh()
            else:
                self._try_to_open(logits)
        plan = self._plans.get(layer)
        if plan is None or len(logits) > self._settings.lane_tokens:
            return None
        lane: Lane = self._lanes[dbo_current_ubatch_id()]
        return lane.route(plan, logits, **inputs)

    def count(self, layer: Layer, ids: Tensor) -> None:
        """For a step that was routed locally."""
        if (plan := self._plans.get(layer)) is not None:
            self._lanes[dbo_current_ubatch_id()].count(plan, ids)

    def why_local(self, layer: Layer) -> str:
        return self._why_closed or self._refused.get(layer, "")

    def counts(self) -> dict[str, int]:
        stats = [lane.stats() for lane in self._lanes]
        return {
            name: sum(getattr(each, name) for each in stats) for name in ("served", "fallbacks")
        }


def refresh_all() -> None:
    for lanes in _ALL:
        lanes.refresh()
