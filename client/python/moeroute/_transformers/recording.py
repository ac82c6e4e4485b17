"""The experts that a model has chosen for a batch."""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from .replay import Batch


class Recording:
    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._length = 0
        self._tokens: Tensor | None = None  # Of the last pass that began at the start.
        self._caches: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def ids(self) -> Tensor:
        """int16 [batch, tokens, MoE layers, topk], with -1 for padding.

        After `generate` it is one token short, since the last one has not been through the model.
        """
        if not self._parts:
            raise ValueError("the model must have run for a recording to have ids, got no pass")
        self._parts = [torch.cat(self._parts, 1)] if len(self._parts) > 1 else self._parts
        return self._parts[0]

    def begin(self, batch: Batch) -> None:
        """A pass may go on from a cache, or go over the same tokens again."""
        earlier, now = self._tokens, batch.input_ids
        same = not self._parts or len(self._parts[0]) == batch.size
        if self._parts and same and batch.start == 0 and earlier is not None and now is not None:
            same = torch.equal(earlier, now[:, : earlier.shape[1]])
        if not same:
            raise ValueError(
                f"a recording must be of one batch, {list(self.ids.shape[:2])} so far, got another "
                "of "
                f"{[batch.size, batch.tokens]}; use a recording for each"
            )
        if batch.start == 0:
            self._tokens = now
        if batch.cache is not None:
            self._caches.add(batch.cache)
            batch.cache.reorder_cache = _refuse_beams

    def add(self, batch: Batch, layers: list[Tensor]) -> None:
        topk, device = max(each.shape[1] for each in layers), layers[0].device
        padded = [
            functional.pad(each.to(device), (0, topk - each.shape[1]), value=-1) for each in layers
        ]
        part = torch.stack(padded, 1).unflatten(0, (batch.size, batch.tokens))
        if batch.mask is not None:
            part.masked_fill_(~batch.mask.to(device)[..., None, None], -1)
        if batch.start < self._length:  # Drafted tokens were rejected, or there is no cache.
            self._parts = [self.ids[:, : batch.start]]
        elif batch.start > self._length:  # The cache was filled before the recording began.
            self._parts.append(
                part.new_full((batch.size, batch.start - self._length, *part.shape[2:]), -1)
            )
        self._parts.append(part)
        self._length = batch.start + batch.tokens

    def close(self) -> None:
        for cache in self._caches:
            vars(cache).pop("reorder_cache", None)


def _refuse_beams(beams: Tensor) -> NoReturn:
    raise ValueError(f"num_beams must be 1 in a recording, got a search among {len(beams)} beams")
