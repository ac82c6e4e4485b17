"""Counts a model's routes on its device, with no launch in any layer.

The top-k writes its ids into memory that stays, and after each real step one kernel counts those of
all the layers. So a graph's replays count, and warm-up, dummy steps and padding do not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .spec import LayerSpec, OwnRows


class Histograms:
    """Of layers that have the same sizes."""

    def __init__(self, layers: Sequence[LayerSpec], like: Tensor) -> None:
        """`like` are one of those layers' ids."""
        self._rows = {each: row for row, each in enumerate(layers)}
        self._sizes = sizes = layers[0].sizes
        self._placement = layers[0].placement_of(layers)
        count, on_gpu = len(layers), like.is_cuda
        with torch.inference_mode(False):
            self._ids = like.new_empty(count, -(-sizes.most_tokens // 4) * 4, sizes.topk)
            self.blank(self._ids.shape[1])
            # By expert, by rank, and the placement.
            self._tables = [
                like.new_zeros(count, sizes.experts, dtype=torch.int64),
                like.new_zeros(count, sizes.ranks, dtype=torch.int64) if sizes.ranks else None,
                self._placement() if self._placement else None,
            ]
        self._stream = torch.cuda.Stream(like.device) if on_gpu else None
        self._reported = self._read = [
            np.zeros((count, each), np.int64) for each in (sizes.experts, sizes.ranks)
        ]

    def room(self, layer: LayerSpec, own: OwnRows) -> Tensor:
        """It is short if the tokens are more than the engine has said."""
        return self._ids[self._rows[layer], own.first_token : own.first_token + own.rows]

    def record(self, layer: LayerSpec, ids: Tensor, own: OwnRows) -> None:
        room = self.room(layer, own)
        if len(room) and room.data_ptr() != ids.data_ptr():
            room.copy_(ids[own.first_row :][: len(room), : self._sizes.topk])

    def blank(self, tokens: int) -> None:
        self._ids[:, :tokens].view(torch.uint8).fill_(0xFF)

    def begin_step(self, tokens: int) -> None:
        if self._sizes.has_shards:  # Earlier steps' shards lay elsewhere.
            self.blank(tokens)
        slots = self._tables[2]
        if self._placement and slots is not None:  # The engine may change it before the count.
            slots.copy_(self._placement())

    def count(self, first_token: int, tokens: int) -> None:
        ids = self._ids[:, first_token : first_token + tokens].flatten(1)
        if ids.numel():
            _native.add_to_histogram(ids, *self._tables)

    def unreported(self) -> list[dict[str, Any]]:
        """As the layers of a ReportLoadRequest. For a thread of its own: it waits for no step."""
        with torch.cuda.StreamContext(self._stream):
            copies = [
                None if each is None else each.to("cpu", copy=True, non_blocking=True)
                for each in self._tables
            ]
        if self._stream:
            self._stream.synchronize()
        *totals, slots = (
            np.zeros((len(self._rows), 0), np.int64) if each is None else each.numpy()
            for each in copies
        )
        self._read = totals
        by_expert, by_rank = (
            now - before for now, before in zip(totals, self._reported, strict=True)
        )
        return [
            {
                "layer": layer.number,
                "topk": self._sizes.topk,
                "load": by_expert[row].tolist(),
                "rank_load": by_rank[row].tolist(),
                "physical_to_logical_map": slots[row].tolist(),
            }
            for layer, row in self._rows.items()
            if by_expert[row].any() or by_rank[row].any()
        ]

    def mark_reported(self) -> None:
        self._reported = self._read
