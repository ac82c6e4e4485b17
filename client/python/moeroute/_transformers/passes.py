"""Follows a model's forward passes, for recording, replay and recomputation."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from .recording import Recording
from .replay import Batch, Replay

if TYPE_CHECKING:
    from .stand_in import StandIn


_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_compiled(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))


def _next_node() -> int:
    """Autograd numbers its nodes as they are made."""
    return int(torch._C._autograd._get_sequence_nr())


def is_recomputing() -> bool:
    """A router runs within `backward` only for gradient checkpointing."""
    return torch._C._current_graph_task_id() != -1


@dataclasses.dataclass(eq=False)
class _Pass:
    batch: Batch
    first_node: int
    last_node: int = 0
    given: Tensor | None = None  # To replay, as [rows, layers, topk].
    is_replayed: bool = False
    chosen: "dict[StandIn, Tensor]" = dataclasses.field(default_factory=dict)


class Passes:
    def __init__(self, body: nn.Module, stand_ins: Sequence["StandIn"], layers: int) -> None:
        """`body` is the innermost model that has those routers, and so many `layers` in all."""
        self.stand_ins, self.layers = list(stand_ins), layers
        self.recording: Recording | None = None
        self.replay: Replay | None = None
        self.is_tracking = False  # Otherwise torch.compile can trace the routers whole.
        self._body, self._is_removed = body, False
        self._hooks: list[Any] = []
        self._current: _Pass | None = None
        self._graphs: weakref.WeakSet[_Pass] = weakref.WeakSet()  # Those that may be recomputed.
        for each in stand_ins:
            each.passes = self

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the model, such as a reference policy, neither records nor replays."""

    @property
    def is_replaying(self) -> bool:
        return self._current is not None and self._current.is_replayed

    def update(self) -> None:
        """After a block has begun or ended."""
        while self._hooks:
            self._hooks.pop().remove()
        self._current = None
        if self.recording or self.replay:
            # A function, since a copy of the model would copy a method's object.
            self._hooks = [
                self._body.register_forward_pre_hook(
                    lambda *given: self._begin(*given), with_kwargs=True
                ),
                self._body.register_forward_hook(lambda body, _, output: self._end(body, output)),
            ]
        self._note_graphs()

    def _note_graphs(self) -> None:
        self.is_tracking = bool(self._hooks) or any(True for _ in self._graphs)

    def remove(self) -> None:
        self.recording = self.replay = None
        self._is_removed = True
        self.update()

    @not_compiled
    def _begin(self, body: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        if body is not self._body or is_recomputing():
            return
        for each in self.stand_ins:
            each.follow_settings()
        batch = Batch.of(
            dict(zip(inspect.signature(body.forward).parameters, given, strict=False)) | named
        )
        self._current = current = _Pass(batch, _next_node())
        if self.replay:
            current.given, current.is_replayed = self.replay.ids_for(batch).flatten(0, 1), True
        if self.recording:
            self.recording.begin(batch)

    def take(self, stand_in: "StandIn", own: Tensor) -> Tensor:
        """The ids that a router is to use, given those that it would choose."""
        current = self._current
        if is_recomputing() or not self._hooks:
            return own
        if current is None:
            raise RuntimeError(
                f"{stand_in.name} must run within a call of its {type(self._body).__name__} to be "
                "recorded or replayed, got a call from elsewhere"
            )
        if len(own) != current.batch.size * current.batch.tokens or stand_in in current.chosen:
            raise RuntimeError(
                f"{stand_in.name} must route the batch's {current.batch.size} x "
                f"{current.batch.tokens} "
                f"tokens once to be recorded or replayed, got a call of {len(own)}"
            )
        if current.given is not None and self.replay:
            given = current.given[:, self.stand_ins.index(stand_in), : own.shape[1]]
            own = self.replay.merge(given.to(own.device), own)
        current.chosen[stand_in] = own.to(torch.int16)
        return current.chosen[stand_in]

    @not_compiled
    def _end(self, body: nn.Module, output: Any) -> None:
        if body is not self._body or self._current is None:
            return
        ended, self._current = self._current, None
        if absent := [each.name for each in self.stand_ins if each not in ended.chosen]:
            raise RuntimeError(
                f"every router must be moeroute's to be recorded or replayed, but {absent[0]} was "
                "not"
            )
        if self.recording:
            self.recording.add(ended.batch, [ended.chosen[each] for each in self.stand_ins])
        ended.given, ended.last_node = None, _next_node()
        ended.batch = Batch(ended.batch.size, ended.batch.tokens)
        nodes = [
            each.grad_fn
            for each in _pytree.tree_leaves(output)
            if isinstance(each, Tensor) and each.grad_fn
        ]
        for node in nodes:  # The graph alone keeps the pass.
            node.register_prehook(lambda _, kept=ended: self._before_backward())
        if nodes:
            self._graphs.add(ended)
            weakref.finalize(ended, self._note_graphs)

    def _before_backward(self) -> None:
        """If `use` has been undone, its routers come back until this `backward` has ended."""
        if not self._is_removed:
            return
        self._is_removed = False
        earlier = [each.install() for each in self.stand_ins]

        def undo() -> None:
            self._is_removed = True
            for each, other in zip(self.stand_ins, earlier, strict=True):
                each.remove(other)

        torch.autograd.Variable._execution_engine.queue_callback(undo)

    def recomputed(self, stand_in: "StandIn") -> tuple[Tensor, bool] | None:
        """What it chose in the pass that made the running node, and whether that was a replay."""
        node: Any = torch._C._current_autograd_node()
        for each in self._graphs:
            if node is not None and each.first_node <= node._sequence_nr() < each.last_node:
                return each.chosen[stand_in], each.is_replayed
        return None
