"""The tables that triton_kernels' matrix products read."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._api.results import Permuted

_TILE_SIZES = (16, 32, 64, 128)


class Ragged(NamedTuple):
    """kernels/ragged/ragged.h has the meanings. The last two are by the size of a tile."""

    row_of_route: Tensor
    route_of_row: Tensor
    row_weights: Tensor
    counts: Tensor
    first_rows: Tensor
    first_tiles: dict[int, Tensor]
    tiles: dict[int, Tensor]

    @staticmethod
    def of(tables: Permuted, weights: Tensor) -> "Ragged":
        """`tables` has blocks of 1."""
        rows, ends = tables.row_of_route.view(-1), tables.expert_ends
        routes, experts = len(rows), len(ends)
        most = min(routes, experts + (routes - experts) // _TILE_SIZES[0])
        # Each row starts at a multiple of 16 bytes, which Triton's kernels are specialised for.
        starts, tiles = (
            ends.new_empty(5, (experts + 4) // 4 * 4),
            ends.new_empty(4, -(-most // 4) * 4),
        )
        by_row = torch.empty_like(rows), weights.new_empty(routes)
        counts = torch.empty_like(ends)
        _native.ragged(rows, ends, weights, *by_row, counts, starts, tiles)
        first_rows, *first_tiles = starts[:, : experts + 1]
        by_size = (dict(zip(_TILE_SIZES, each, strict=True)) for each in (first_tiles, tiles))
        return Ragged(rows, *by_row, counts, first_rows, *by_size)
