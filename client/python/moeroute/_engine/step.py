"""The record of one forward pass through a layer. Each stage leaves in it what later ones need."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._api.results import Alignment, Permuted, Quantized
from .spec import OwnRows


class Blocks(NamedTuple):
    """All that an alignment or a permutation's tables depend on, besides the ids."""

    size: int
    num_experts: int
    expert_map: Tensor | None
    map_after: bool = False
    local_experts: int = 0  # Only of a permutation.
    length: int = 0  # Of an alignment's routes and padding, if the experts want more than it needs.

    def same(self, other: "Blocks | None") -> bool:
        return (
            other is not None
            and self.expert_map is other.expert_map
            and self._replace(expert_map=None) == other._replace(expert_map=None)
        )

    def room(self, device: torch.device) -> dict[str, Tensor]:
        lengths = {"sorted_into": self.length, "experts_into": -(-self.length // self.size)}
        return {
            name: torch.empty(length, dtype=torch.int32, device=device)
            for name, length in lengths.items()
            if length
        }

    def options(self) -> dict[str, Any]:
        last = {"num_local_experts": self.local_experts} if self.local_experts else {}
        return {"block_size": self.size, "expert_map": self.expert_map} | (
            last or {"map_after": self.map_after}
        )


class Quantization(NamedTuple):
    group_size: int
    power_of_two: bool


class Request(NamedTuple):
    """What the experts ask for, as far as the top-k's call can make it."""

    blocks: Blocks | None = None
    quantization: Quantization | None = None
    into: Tensor | None = None  # The engine's room for the permuted rows.

    def feasible(self, has_states: bool) -> "Request":
        """One call quantises only what its gate takes, and into a permutation's rows if any."""
        permutes = self.blocks is not None and self.blocks.local_experts > 0
        return self if has_states and permutes == (self.into is not None) else Request(self.blocks)

    def options(self) -> dict[str, Any]:
        options = self.blocks.options() if self.blocks else {}
        if self.blocks and self.blocks.local_experts:
            options["permute"] = True
        if self.quantization:
            options |= self.quantization._asdict()
        if self.into is not None:
            options |= {"into": self.into, **_FOR_A_GEMM}
        return options


_FOR_A_GEMM = {"transposed_scales": True, "skip_padding": True}


class Routed:
    """A step's routes as the top-k left them, and what was made with them."""

    def __init__(self, outputs: Mapping[str, Tensor], request: Request) -> None:
        """The ids are no inference tensor, which would not count changes."""
        self.weights, self.ids = outputs["weights"], outputs["ids"]
        self.request, self._outputs, self._version = request, outputs, self.ids._version

    def has(self, ids: Tensor) -> bool:
        """Whether these are its ids, unchanged."""
        return ids is self.ids and ids._version == self._version

    def made(self, kind: Any) -> Any:
        return kind._make(self._outputs[name] for name in kind._fields)


class Sum(NamedTuple):
    """The arguments of `combine`. Without `row_of_route`, `rows` is [tokens, topk, hidden]."""

    rows: Tensor
    weights: Tensor | None = None
    row_of_route: Tensor | None = None
    topk_ids: Tensor | None = None
    expert_map: Tensor | None = None
    scale: float = 1.0

    def write(self, output: Tensor, shared: Tensor | None = None, scale: float = 1.0) -> Tensor:
        rows, topk = self.rows, 0
        if self.row_of_route is None:
            rows, topk = rows.flatten(0, 1), rows.shape[1]
        scale *= self.scale
        ops._combine_into(rows, *self[1:3], shared, *self[3:5], output, topk=topk, scale=scale)
        return output


@dataclasses.dataclass(slots=True)
class Step:
    routed: Routed | None = None  # It may be there from the start, if it came with the tokens.
    router_called: bool = False
    hidden_states: Tensor | None = None  # What moeroute's gate took.
    own_logits: Tensor | None = None  # What it gave, in shadow mode.
    # For the top-k: a placement of the experts, shared experts, and the ids' dtype.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    num_experts: int = 0  # That the ids are of.
    asked: Request = Request()  # noqa: RUF009 It cannot change.
    quantized: Tensor | None = None  # The hidden states, as the experts got them.
    owes_rows: bool = False  # Those are blank, since the rows have been permuted already.
    sum_waits: bool = False  # For the shared experts, whose output it is to add.
    sum: Sum | None = None
    # Where its tokens lie among those that are counted, if they are.
    first_token: int | None = None
    counted: tuple[Tensor, OwnRows] | None = None  # The ids as the experts get them.

    def _made_for(self, ids: Tensor, blocks: Blocks) -> Routed | None:
        routed = self.routed
        if not (routed and routed.has(ids) and blocks.num_experts == self.num_experts):
            return None
        if self.asked.blocks is None:
            self.asked = self.asked._replace(blocks=blocks)
        return routed if blocks.same(routed.request.blocks) else None

    def align(self, ids: Tensor, blocks: Blocks) -> Alignment:
        if routed := self._made_for(ids, blocks):
            return Alignment(*routed.made(Alignment))
        options = blocks.options() | blocks.room(ids.device)
        return Alignment(*ops._align_into(ids, num_experts=blocks.num_experts, **options))

    def tables(self, ids: Tensor, blocks: Blocks) -> Permuted:
        if routed := self._made_for(ids, blocks):
            return Permuted(*routed.made(Permuted))
        return Permuted(*ops.permute(None, ids, num_experts=blocks.num_experts, **blocks.options()))

    def quantize(self, states: Tensor, how: Quantization) -> Quantized:
        routed, own = self.routed, self.hidden_states
        if not (routed and states is own and self.quantized is None):
            return Quantized(*ops.quantize(states, **how._asdict()))
        self.asked = self.asked._replace(quantization=how)
        if routed.request.quantization != how:
            rows, scales = ops.quantize(states, **how._asdict())
        else:
            rows, scales = routed.made(Quantized)
            if routed.request.into is not None:
                self.owes_rows = True
                rows, scales = (
                    rows.new_empty(states.shape),
                    scales.new_empty(len(states), len(scales)),
                )
        self.quantized = rows
        return Quantized(rows, scales)

    def permute(
        self, given: Quantized, ids: Tensor, blocks: Blocks, into: Tensor | None
    ) -> Permuted:
        """The scales are transposed, and the padding is not written."""
        routed, (states, scales), options = self._made_for(ids, blocks), given, blocks.options()
        if states is self.quantized and (how := self.asked.quantization):
            if self.asked.blocks is blocks:
                self.asked = self.asked._replace(into=into)
            if self.owes_rows:
                self.owes_rows = False
                if routed:
                    return Permuted(*routed.made(Permuted))
                states, scales, options = self.hidden_states, None, options | how._asdict()
        options |= {"num_experts": blocks.num_experts, "into": into, **_FOR_A_GEMM}
        return Permuted(*ops._permute_into(states, ids, scales, **options))
