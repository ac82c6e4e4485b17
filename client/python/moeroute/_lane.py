import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack

from . import _arrays, _native
from ._arrays import Array, Shared
from ._plan import Plan
from ._results import Routes
from ._stages import Inputs
from ._steps import as_int, step_name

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
    missing_sources: list[int]  # Late, dead or amiss in the last step.
    missed_steps: list[int]  # By source.
    in_line: int = 0  # Routed by a lane on a GPU itself, by choice.
    why_slow: str = ""  # For an exchange whose sources are badly placed.


class Lane:
    """One step at a time: a call that overlaps another thread's is refused. See `Router.lane`.

    On a GPU its calls only queue kernels on torch's current stream, and can be captured into a
    graph. Keep the lane open for as long as that graph.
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
        return _arrays.view_of(self._native.logits(_native_of(plan), rows), as_torch=self._gpu >= 0)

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
        `layer` or else its place in the lane. Without `step` the calls are counted. An exchange's
        step may have no plan. `block_size` is at most the plan's, and replaces it for this step; 0
        leaves the alignment out.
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
        """The step's routes. They are the lane's own, and valid until its next `wait`."""
        return self._native.wait(self._stream(), functools.partial(self._view, self._step_as_torch))

    def route(self, plan: Plan, logits: Array | None = None, **inputs: Unpack[Inputs]) -> Routes:
        """`submit`, then `wait`."""
        view = functools.partial(self._view, self._gives_torch(logits, inputs))
        return self._native.route(
            _native_of(plan), {"logits": logits, **inputs}, self._stream(), view
        )

    def reply(self, output: Array) -> None:
        """Sends an exchange's sources their rows of `output`, which is like `hidden_states`."""
        self._native.reply(output, self._stream())

    def count(self, plan: Plan, ids: Array) -> None:
        """Adds the `ids` of a step that was routed without the lane to the server's load."""
        self._native.count(_native_of(plan), ids, self._stream())

    def give_up(self) -> None:
        """From any thread: no `wait`, begun or to come, waits for a source any longer."""
        self._native.give_up()

    def stats(self) -> LaneStats:
        return LaneStats(*self._native.stats())

    def _gives_torch(self, logits: Array | None, inputs: Inputs) -> bool:
        first = inputs.get("hidden_states") if logits is None else logits
        return self._as_torch or _arrays.is_torch(first)

    def _stream(self) -> int:
        return _arrays.current_stream(self._gpu) if self._gpu >= 0 else 0

    def _view(self, as_torch: bool, key: bytes, make: Callable[[], dict[str, Shared]]) -> Routes:
        if (routes := self._views.get((key, as_torch))) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            views = {name: _arrays.view_of(one, as_torch=as_torch) for name, one in make().items()}
            routes = self._views[key, as_torch] = Routes(**{"weights": None, "ids": None, **views})
        return routes


def _native_of(plan: Plan) -> _native.Plan:
    if not isinstance(plan, Plan):
        raise ValueError(f"plan must be a Plan, got {type(plan).__name__}")
    return plan._native


def open_lane(
    router: _native.Router,
    plans: Sequence[Plan],
    max_tokens: int,
    device: Any,
    timeout_ms: float,
    on_timeout: str,
    sources: int,
    pinned: bool,
    hidden_size: int | None,
    hidden_dtype: Any,
    reply_timeout_ms: float,
    source_timeout_ms: float | None,
) -> Lane:
    named = re.fullmatch(r"cpu|cuda:(\d{1,4})", str(device))
    for name, value, valid, rule in (
        ("plans", plans, isinstance(plans, Sequence), "a sequence of plans"),
        ("device", device, named, "cpu or cuda:N"),
        ("timeout_ms", timeout_ms, isinstance(timeout_ms, int | float), "a number"),
        ("on_timeout", on_timeout, on_timeout in ("local", "invalid"), "local or invalid"),
        ("hidden_size", hidden_size, hidden_size != 0, "at least 1, or None"),
        (
            "reply_timeout_ms",
            reply_timeout_ms,
            isinstance(reply_timeout_ms, int | float),
            "a number",
        ),
        (
            "source_timeout_ms",
            source_timeout_ms,
            isinstance(source_timeout_ms, int | float | None),
            "a number, or None",
        ),
    ):
        if not valid:
            raise ValueError(f"{name} must be {rule}, got {value!r}")
    gpu = int(named[1]) if named and named[1] else -1
    native = _native.open_lane(
        router,
        [_native_of(plan) for plan in plans],
        as_int("max_tokens", max_tokens),
        gpu,
        timeout_ms,
        on_timeout == "local",
        as_int("sources", sources),
        bool(pinned),
        0 if hidden_size is None else as_int("hidden_size", hidden_size),
        hidden_dtype,
        reply_timeout_ms,
        source_timeout_ms,
    )
    return Lane(native, gpu, as_torch=type(hidden_dtype).__module__ == "torch")
