import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack

from .. import _native
from . import arrays
from .arrays import Array, Shared
from .keywords import Inputs
from .plan import Plan
from .results import Routes
from .steps import as_int, step_name

# A view keeps its memory, and on the host a lane has new memory whenever its thread changes.
_MOST_VIEWS = 16


@dataclasses.dataclass(frozen=True)
class LaneStats:
    """The counts are of steps that have finished."""

    served: int
    resident: int  # Served by a resident kernel.
    fallbacks: int  # The server, or a source, was late.
    refused: int  # Fallbacks after the server answered with an error.
    server_device: str
    why_cpu: str  # For a lane on a GPU that the CPU serves.
    missing_sources: list[int]  # Late, dead or mismatched in the last step.
    missed_steps: list[int]  # By source.
    in_line: int  # Routed by the lane itself, by choice or after an update of a plan.
    why_slow: str  # For an exchange whose sources are badly placed.


class Lane:
    """One step at a time: a call that overlaps another thread's is refused. See `Router.lane`.

    On a GPU its calls only queue kernels on torch's current stream, and can be captured into a
    graph. From then on only `close` frees it.

    A step that fails on a GPU cannot raise. `check` raises for it, and so does the next call that
    is not captured. If that call would begin a step it does not, and if it ends one it still does.
    """

    def __init__(self, native: _native.Lane, gpu: int, as_torch: bool) -> None:
        self._native = native
        self._gpu = gpu
        self._as_torch = as_torch or gpu >= 0  # Whatever it is given.
        self._step_as_torch = self._as_torch
        self._views: dict[tuple[bytes, bool], Routes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for its calls on the GPU, but not for a graph's replays, and ends its session."""
        self._views.clear()
        self._native.close()

    def logits(self, plan: Plan, rows: int) -> Array:
        """The lane's own room for a step's logits: a torch tensor on a GPU, else a NumPy array."""
        return arrays.view_of(self._native.logits(_native_of(plan), rows), as_torch=self._gpu >= 0)

    def submit(self, plan: Plan, logits: Array | None = None, **inputs: Unpack[Inputs]) -> None:
        """Starts a step. Its arrays may be reused at once, unless they are the lane's own."""
        self._native.submit(_native_of(plan), {"logits": logits, **inputs}, self._stream())
        self._step_as_torch = self._gives_torch(logits, inputs)

    def expect(
        self,
        plan: Plan | None,
        rows: Sequence[int],
        *,
        step: int | Array | None = None,
        layer: int | None = None,
        block_size: int | None = None,
    ) -> None:
        """Starts a merged lane's step, in which each source has so many rows.

        It takes only the entries that have this `step` and `layer`, which is by default the plan's
        `layer` or else its place in the lane. `step` must be given. An exchange's step may have no
        plan. `block_size` is at most the plan's, and replaces it for this step; 0 leaves the
        alignment out.
        """
        if not isinstance(rows, Iterable):
            raise ValueError(f"rows must be a sequence of ints, got {rows!r}")
        counts = [as_int("rows", count) for count in rows]
        native = None if plan is None else _native_of(plan)
        size = None if block_size is None else as_int("block_size", block_size)
        self._native.expect(native, counts, *step_name(step, layer), self._stream(), size)

    def ticket(self, source: int) -> str:
        """The secret that a merged lane's source gives to `Router.join`."""
        return self._native.ticket(as_int("source", source))

    def wait(self) -> Routes:
        """The step's routes. They are the lane's own, and valid until its next `wait`.

        A merged lane raises TimeoutError if it lacks a source, unless it is an exchange or skips.
        """
        return self._native.wait(self._stream(), functools.partial(self._view, self._step_as_torch))

    def route(self, plan: Plan, logits: Array | None = None, **inputs: Unpack[Inputs]) -> Routes:
        """`submit`, then `wait`."""
        view = functools.partial(self._view, self._gives_torch(logits, inputs))
        return self._native.route(
            _native_of(plan), {"logits": logits, **inputs}, self._stream(), view
        )

    def reply(self, output: Array, *, latest: bool = False) -> None:
        """Sends an exchange's sources their rows of `output`, which is like `hidden_states`.

        If an earlier step has had no reply it is refused, unless `latest` says that the last step
        is meant.
        """
        self._native.reply(output, self._stream(), bool(latest))

    def check(self) -> None:
        """Waits for the current stream, and raises if a step has failed since it last raised."""
        self._native.check(self._stream())

    def count(self, plan: Plan, ids: Array) -> None:
        """Adds the `ids` of a step that was routed without the lane to the server's load."""
        self._native.count(_native_of(plan), ids, self._stream())

    def give_up(self, source: int | None = None) -> None:
        """From any thread: no `wait` waits for that source, until its ticket is taken over.

        By default that goes for each source that is dead, overdue or was absent from the last step,
        and if there is none, for all.
        """
        self._native.give_up(None if source is None else as_int("source", source))

    def stats(self) -> LaneStats:
        return LaneStats(*self._native.stats())

    def _gives_torch(self, logits: Array | None, inputs: Inputs) -> bool:
        first = inputs.get("hidden_states") if logits is None else logits
        return self._as_torch or arrays.is_torch(first)

    def _stream(self) -> int:
        return arrays.current_stream(self._gpu) if self._gpu >= 0 else 0

    def _view(self, as_torch: bool, key: bytes, make: Callable[[], dict[str, Shared]]) -> Routes:
        if (routes := self._views.get((key, as_torch))) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            views = {name: arrays.view_of(one, as_torch=as_torch) for name, one in make().items()}
            routes = self._views[key, as_torch] = Routes(**{"weights": None, "ids": None, **views})
        return routes


def _native_of(plan: Plan) -> _native.Plan:
    if not isinstance(plan, Plan):
        raise ValueError(f"plan must be a Plan, got {type(plan).__name__}")
    return plan._native


def open_lane(router: _native.Router, plans: Sequence[Plan], device: Any, **options: Any) -> Lane:
    """`options` are the rest of `Router.lane`'s, which the bindings check."""
    if not isinstance(plans, Sequence):
        raise ValueError(f"plans must be a sequence of plans, got {plans!r}")
    if not (named := re.fullmatch(r"cpu|cuda:(\d{1,4})", str(device))):
        raise ValueError(f"device must be cpu or cuda:N, got {device!r}")
    gpu = int(named[1] or -1)
    native = _native.open_lane(router, [_native_of(plan) for plan in plans], gpu, options)
    return Lane(native, gpu, as_torch=type(options["hidden_dtype"]).__module__ == "torch")
