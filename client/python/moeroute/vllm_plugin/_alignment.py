"""The alignment that vLLM's Triton experts ask for, made with the top-k where that can be done."""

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


class Prepared(NamedTuple):
    """A step's routes, which came with its tokens."""

    weights: Tensor
    ids: Tensor
    blocks: Blocks | None
    alignment: tuple[Tensor, ...]


class Routed:
    """A step's ids as the top-k left them, and any alignment that was made with them."""

    def __init__(
        self,
        shape: tuple[int, int],
        ids: Tensor,
        blocks: Blocks | None,
        alignment: tuple[Tensor, ...],
    ) -> None:
        """`shape` is the logits'. `ids` is no inference tensor, which would not count changes."""
        self.shape, self.ids, self._version = shape, ids, ids._version
        self._blocks, self._alignment = blocks, alignment
        self.wanted: Blocks | None = None  # What the top-k's call could have made for the experts.

    def alignment(self, ids: Tensor, blocks: Blocks) -> tuple[Tensor, ...] | None:
        """None unless it was made for just these."""
        unchanged = ids is self.ids and ids._version == self._version
        if not unchanged or blocks.num_experts != self.shape[1]:
            return None
        self.wanted = blocks
        return self._alignment if self._blocks and self._blocks.same(blocks) else None


class Forecast:
    """What a layer's experts asked for at each batch size, when they were last given it.

    The block size, and whether to align at all, depend on tuning that differs by release, GPU and
    back end. vLLM runs a batch size before it captures it, so its graphs get the single call.
    """

    _MOST_SIZES = 1024

    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, int], Blocks | None] = {}

    def blocks(self, shape: tuple[int, int]) -> Blocks | None:
        return self._by_shape.get(shape)

    def learn(self, routed: Routed) -> None:
        if len(self._by_shape) >= self._MOST_SIZES:
            self._by_shape.clear()
        self._by_shape[routed.shape] = routed.wanted
