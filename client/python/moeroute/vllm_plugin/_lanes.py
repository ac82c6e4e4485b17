"""Lanes that a model's layers share: one for each micro-batch."""

import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import Routes, connect
from .._stages import Inputs
from . import _settings
from ._layer import Layer, can_wait

_OPEN: "weakref.WeakSet[Lanes]" = weakref.WeakSet()


class Lanes:
    def __init__(self, layers: Sequence[Layer], logits: Tensor, micro_batches: int) -> None:
        """For logits of that dtype and device. The first of the layers is the first to run."""
        self.max_tokens = _settings.number("MOEROUTE_VLLM_LANE_TOKENS", int, 128)
        router = connect(os.environ.get("MOEROUTE_VLLM_SERVER"))
        self._plans = {
            layer: router.plan(
                layer.config(),
                layer.bias(),
                dtype=logits.dtype,
                layer=layer.number,
                **layer.tables(),
            )
            for layer in layers
        }
        self._uploaded = self._constants()
        self._lanes = [
            router.lane(
                list(self._plans.values()),
                max_tokens=self.max_tokens,
                device=logits.device,
                timeout_ms=_settings.number("MOEROUTE_VLLM_TIMEOUT_MS", float, 5.0),
            )
            for _ in range(micro_batches)
        ]
        _OPEN.add(self)

    def _constants(self) -> Tensor:
        """The bits of all of them."""
        tensors = [
            each for layer in self._plans for each in (layer.bias(), *layer.tables().values())
        ]
        parts = [each.flatten().view(torch.uint8) for each in tensors if isinstance(each, Tensor)]
        return torch.cat(parts) if parts else torch.empty(0)

    def refresh(self) -> None:
        # vLLM tells a plugin nothing of a reload, and copies in a way that leaves no trace.
        constants = self._constants()
        if constants.is_cuda:
            torch.cuda.current_stream().synchronize()
        if torch.equal(constants, self._uploaded):
            return
        for layer, plan in self._plans.items():
            plan.update(bias=layer.bias(), **layer.tables())
        self._uploaded = constants

    def route(
        self, layer: Layer, micro_batch: int, logits: Tensor, inputs: Inputs
    ) -> Routes | None:
        """None for a batch that is too large."""
        if layer is next(iter(self._plans)) and can_wait(logits):
            self.refresh()
        if len(logits) > self.max_tokens:
            return None
        return self._lanes[micro_batch].route(self._plans[layer], logits, **inputs)

    def counts(self) -> dict[str, int]:
        stats = [lane.stats() for lane in self._lanes]
        return {
            name: sum(getattr(each, name) for each in stats) for name in ("served", "fallbacks")
        }


def refresh_all() -> None:
    for lanes in _OPEN:
        lanes.refresh()
