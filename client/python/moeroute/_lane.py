import dataclasses
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self, Unpack

from . import _arrays, _native
from ._arrays import Array
from ._plan import Plan
from ._results import Routes
from ._stages import Inputs, route_call


@dataclasses.dataclass(frozen=True)
class LaneStats:
    """The counts are of steps that have finished."""

    served: int
    resident: int  # Served by a resident kernel.
    fallbacks: int
    refused: int  # Fallbacks after the server answered with an error.
    server_device: str
    why_cpu: str  # For a lane on a GPU that the CPU serves.
    missing_sources: list[int]  # Late, dead or amiss in the last step.
    missed_steps: list[int]  # By source.


@dataclasses.dataclass(frozen=True)
class SourceStats:
    """Entries that a source has dropped."""

    late: int  # The lane had gone on to a later step.
    overflowed: int  # The ring stayed full for the time-out.


class Lane:
    """One step at a time, from one thread at a time. See `Router.lane`.

    On a GPU its calls only queue kernels on torch's current stream, and can be captured into a
    graph. Keep it open for as long as that graph.
    """

    def __init__(self, native: _native.Lane, gpu: int) -> None:
        self._native = native
        self._gpu = gpu
        self._submitted: tuple[Plan | None, int, bool] = (None, 0, False)
        self._routes: dict[Plan | None, tuple[object, Routes]] = {}  # Each plan's last.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for its steps on the GPU, and ends its session."""
        self._routes.clear()
        self._native.close()

    def logits(self, plan: Plan, rows: int) -> Array:
        """The lane's own room for a step's logits: a torch tensor on a GPU, else a NumPy array."""
        return _arrays.view_of(self._native.logits(_native_of(plan), rows), as_torch=self._gpu >= 0)

    def submit(self, plan: Plan, logits: Array, **inputs: Unpack[Inputs]) -> None:
        """Starts a step. Its arrays may be reused at once, unless they are the lane's own."""
        call = route_call({"logits": logits, **inputs})
        self._native.submit(_native_of(plan), call.values, self._stream())
        self._submitted = (plan, len(logits), self._gpu >= 0 or _arrays.is_torch(logits))

    def expect(self, plan: Plan, rows: Sequence[int]) -> None:
        """Starts a merged lane's step, in which each source has so many rows."""
        if not isinstance(rows, Iterable):
            raise ValueError(f"rows must be a sequence of ints, got {rows!r}")
        counts = [_as_int("rows", count) for count in rows]
        self._native.expect(_native_of(plan), counts, self._stream())
        self._submitted = (plan, sum(counts), self._gpu >= 0)

    def ticket(self, source: int) -> str:
        """The secret that a merged lane's source gives to `Router.join`."""
        return self._native.ticket(_as_int("source", source))

    def wait(self) -> Routes:
        """The step's routes. They are the lane's own, and valid until its next `wait`."""
        plan, _, as_torch = self._submitted
        step, routes = self._routes.get(plan, (None, None))
        outputs = self._native.wait(self._stream(), step != self._submitted)
        if routes is None or outputs:
            routes = Routes(
                **{name: _arrays.view_of(view, as_torch=as_torch) for name, view in outputs.items()}
            )
            self._routes[plan] = (self._submitted, routes)
        return routes

    def route(self, plan: Plan, logits: Array, **inputs: Unpack[Inputs]) -> Routes:
        """`submit`, then `wait`."""
        self.submit(plan, logits, **inputs)
        return self.wait()

    def stats(self) -> LaneStats:
        return LaneStats(*self._native.stats())

    def _stream(self) -> int:
        return _arrays.current_stream(self._gpu) if self._gpu >= 0 else 0


class Source:
    """One source of a merged lane, for one thread at a time. See `Router.join`."""

    def __init__(self, native: _native.Source) -> None:
        self._native = native

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for its steps on the GPU."""
        self._native.close()

    def submit(self, logits: Array, **inputs: Unpack[Inputs]) -> None:
        """Once for every step of the lane, even with no rows. On a GPU it can be captured."""
        call = route_call({"logits": logits, **inputs})
        self._native.submit(call.values, call.stream_and_gpu()[0])

    def stats(self) -> SourceStats:
        return SourceStats(*self._native.stats())


def _as_int(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or abs(number := operator.index(value)) >= 2**63:
        raise ValueError(f"{name} must be an int, got {value!r}")
    return number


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
) -> Lane:
    named = re.fullmatch(r"cpu|cuda:(\d{1,4})", str(device))
    for name, value, valid, rule in (
        ("plans", plans, isinstance(plans, Sequence), "a sequence of plans"),
        ("device", device, named, "cpu or cuda:N"),
        ("timeout_ms", timeout_ms, isinstance(timeout_ms, int | float), "a number"),
        ("on_timeout", on_timeout, on_timeout in ("local", "invalid"), "local or invalid"),
    ):
        if not valid:
            raise ValueError(f"{name} must be {rule}, got {value!r}")
    gpu = int(named[1]) if named and named[1] else -1
    natives = [_native_of(plan) for plan in plans]
    return Lane(
        _native.open_lane(
            router,
            natives,
            _as_int("max_tokens", max_tokens),
            gpu,
            timeout_ms,
            on_timeout == "local",
            _as_int("sources", sources),
            bool(pinned),
        ),
        gpu,
    )
