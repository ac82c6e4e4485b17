"""Shadow mode: the engine's answers are used, and local mode's are compared with them.

That is done on their device, so that a graph's replays count too.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import RouterConfig, _native, ops
from .._api.keywords import Inputs
from .._api.results import Topk
from .layer import Result, Stock
from .local_mode import LocalLayer
from .settings import Settings
from .spec import LayerSpec
from .step import Step

KINDS = ("equal", "tied", "different", "rounded")
_SECONDS_BETWEEN_LOGS = 60


def classify(
    config: RouterConfig,
    logits: Tensor,
    bias: Tensor | None,
    ours: Topk,
    theirs: Topk,
    counts: Tensor,
    *own_gates: Tensor,
) -> Tensor:
    """Adds each token to the count of its kind, in one kernel.

    `ours` is from their `logits`. `own_gates` are our logits and the ids from those, if any.
    """
    # A hash layer's weights are compared as a flat top-k's are, so its table is not needed.
    selection = {**vars(config), "hash_routing": False}
    route = {"config": selection, "logits": logits.detach(), "bias": bias, "out": ours._asdict()}
    _native.compare(route, *(each.contiguous() for each in theirs), counts, *own_gates)
    return counts


class ShadowLayer(LocalLayer):
    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        # The top-k's tokens by kind, and the other stages' calls: equal ones, and different ones.
        self._counts: dict[str, Tensor] = {}
        self._logged_at = time.monotonic()

    def _counts_of(self, stage: str, like: Tensor) -> Tensor:
        if stage not in self._counts:
            with torch.inference_mode(False):
                self._counts[stage] = like.new_zeros(len(KINDS), dtype=torch.int64)
        return self._counts[stage]

    def gate(self, step: Step, hidden_states: Tensor) -> None:
        if gate := self.usable_gate(hidden_states):
            step.own_logits = ops.gate(hidden_states, *gate)

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        spec, ours, theirs = self.spec, Topk(*self._route(logits, inputs)[:2]), Topk(*stock())
        own, own_gates = step.own_logits, []
        if own is not None and own.shape == logits.shape:  # Else other ranks' have joined them.
            own_gates = [own, self._route(own, inputs)[1]]
        counts = self._counts_of("topk", logits)
        classify(spec.config, logits, spec.bias(), ours, theirs, counts, *own_gates)
        is_due = time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOGS
        if is_due and spec.engine.can_wait(logits):
            self._logged_at = time.monotonic()
            spec.engine.log.info("moeroute in the shadow of %s: %s", spec.name, self.report())
        return theirs

    def _run(
        self,
        stage: str,
        ours: Callable[[], Result],
        stock: Callable[[], Result],
        same: Callable[..., Tensor],
    ) -> Result:
        theirs = stock()
        if self.takes(stage):
            verdict = same(ours(), theirs)
            self._counts_of(stage, verdict)[:2].add_(torch.stack([verdict, ~verdict]))
        return theirs

    def _room(self, output: Tensor) -> Tensor:
        return torch.empty_like(output)

    def report(self) -> dict[str, Any]:
        counts = {stage: each.tolist() for stage, each in self._counts.items()}
        entry = super().report()
        entry["compared"] = entry.pop("taken")
        entry.update(zip(KINDS, counts.pop("topk", ()), strict=False))
        calls = {stage: {"equal": each[0], "different": each[1]} for stage, each in counts.items()}
        return entry | {"calls": calls}
