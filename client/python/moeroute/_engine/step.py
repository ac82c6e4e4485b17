"""The record of one forward pass through a layer. Each stage leaves in it what later ones need."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from .. import ops


class Blocks(NamedTuple):
    """All that an alignment depends on, besides the ids."""

    size: int
    num_experts: int
    expert_map: Tensor | None
    map_after: bool

    def same(self, other: "Blocks") -> bool:
        return (
            self.size == other.size
            and self.num_experts == other.num_experts
            and self.expert_map is other.expert_map
            and self.map_after == other.map_after
        )

    def align(self, ids: Tensor) -> tuple[Tensor, ...]:
        alignment: tuple[Tensor, ...] = ops.align_block_size(
            ids,
            self.expert_map,
            num_experts=self.num_experts,
            block_size=self.size,
            map_after=self.map_after,
        )
        return alignment


class Routed:
    """A step's routes as the top-k left them, and any alignment that was made with them."""

    def __init__(
        self, weights: Tensor, ids: Tensor, blocks: Blocks | None, alignment: tuple[Tensor, ...]
    ) -> None:
        """`ids` is no inference tensor, which would not count changes."""
        self.weights, self.ids, self._version = weights, ids, ids._version
        self.blocks, self.alignment = blocks, alignment

    def has(self, ids: Tensor) -> bool:
        """Whether these are its ids, unchanged."""
        return ids is self.ids and ids._version == self._version


@dataclasses.dataclass(slots=True)
class Step:
    routed: Routed | None = None  # It may be there from the start, if it came with the tokens.
    router_called: bool = False
    wanted: Blocks | None = None  # What the experts asked for, if the top-k could have made it.
