import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, Unpack

from . import _arrays, _native
from ._arrays import Array
from ._plan import Plan
from ._results import Routes
from ._stages import Inputs, route_call


class LaneStats(NamedTuple):
    """The counts are of steps that have finished."""

    served: int
    fallbacks: int
    refused: int  # Fallbacks after the server answered with an error.
    server_device: str
    why_cpu: str  # For a lane on a GPU that the CPU serves.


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
) -> Lane:
    named = re.fullmatch(r"cpu|cuda:(\d{1,4})", str(device))
    for name, value, valid, rule in (
        ("plans", plans, isinstance(plans, Sequence), "a sequence of plans"),
        (
            "max_tokens",
            max_tokens,
            isinstance(max_tokens, int) and abs(max_tokens) < 2**63,
            "an int",
        ),
        ("device", device, named, "cpu or cuda:N"),
        ("timeout_ms", timeout_ms, isinstance(timeout_ms, int | float), "a number"),
        ("on_timeout", on_timeout, on_timeout in ("local", "invalid"), "local or invalid"),
    ):
        if not valid:
            raise ValueError(f"{name} must be {rule}, got {value!r}")
    gpu = int(named[1]) if named and named[1] else -1
    natives = [_native_of(plan) for plan in plans]
    return Lane(
        _native.open_lane(router, natives, max_tokens, gpu, timeout_ms, on_timeout == "local"), gpu
    )
