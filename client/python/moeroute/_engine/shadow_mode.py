"""Shadow mode: the engine's top-k is used, and ours is compared with it.

That is done on their device, so that a graph's replays count too.
"""

import time
from typing import Any

import torch
from torch import Tensor

from .. import RouterConfig, _native
from .._api.keywords import Inputs
from .._api.results import Topk
from .layer import Layer, Stock
from .settings import Settings
from .spec import LayerSpec
from .step import Step

KINDS = ("equal", "tied", "different")
_SECONDS_BETWEEN_LOGS = 60


def classify(
    config: RouterConfig,
    logits: Tensor,
    bias: Tensor | None,
    ours: Topk,
    weights: Tensor,
    ids: Tensor,
    counts: Tensor | None = None,
) -> Tensor:
    """Adds each token to the count of its kind, in one kernel. `weights` and `ids` are theirs."""
    if counts is None:
        counts = logits.new_zeros(len(KINDS), dtype=torch.int64)
    out = {"weights": ours.weights, "ids": ours.ids}
    # A hash layer's weights are compared as a flat top-k's are, so its table is not needed.
    selection = {**vars(config), "hash_routing": False}
    route = {"config": selection, "logits": logits, "bias": bias, "out": out}
    _native.compare(route, weights, ids, counts)
    return counts


class ShadowLayer(Layer):
    def __init__(self, spec: LayerSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self._counts: Tensor | None = None
        self._logged_at = time.monotonic()

    def _topk(
        self, step: Step, logits: Tensor, inputs: Inputs, stock: Stock
    ) -> tuple[Tensor, Tensor]:
        spec, ours, theirs = self.spec, Topk(*self._route(logits, inputs)[:2]), stock()
        if self._counts is None:
            with torch.inference_mode(False):
                self._counts = logits.new_zeros(len(KINDS), dtype=torch.int64)
        classify(spec.config, logits, spec.bias(), ours, *theirs, self._counts)
        if time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOGS and spec.engine.can_wait(
            logits
        ):
            self._logged_at = time.monotonic()
            spec.engine.log.info("moeroute in the shadow of %s: %s", spec.name, self.report())
        return theirs

    def report(self) -> dict[str, Any]:
        counts = () if self._counts is None else zip(KINDS, self._counts.tolist(), strict=True)
        return super().report() | dict(counts)
