import dataclasses
from typing import Any, Self, Unpack

from .. import _native
from . import arrays
from .arrays import Array
from .keywords import Inputs
from .steps import step_name


@dataclasses.dataclass(frozen=True)
class SourceStats:
    late: int  # Entries dropped since the lane had gone on to a later step.
    overflowed: int  # Entries dropped since the ring stayed full for `source_timeout_ms`.
    unanswered: int = 0  # Steps for which `receive` had no reply.
    owner_gone: bool = False  # An exchange's owner has closed it, or died.
    why_slow: str = ""  # From its first step on, if it is badly placed.


class Source:
    """One source of a merged lane, for one thread at a time. See `Router.join`.

    On a GPU its calls only queue kernels on torch's current stream, and can be captured. It
    ends, and reports failures, as a `Lane` does.
    """

    def __init__(self, router: _native.Router, ticket: str) -> None:
        self._router = router
        self._native = _native.join(router, _checked(ticket))
        self._like: Any = None  # An empty array like the last hidden states.
        self._shape: tuple[int, ...] = ()
        self._gpu = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for its calls on the GPU, but not for a graph's replays."""
        self._native.close()

    def submit(
        self,
        logits: Array | None = None,
        *,
        step: int | Array | None = None,
        layer: int | None = None,
        **inputs: Unpack[Inputs],
    ) -> None:
        """Sends this source's rows of a step. Its arrays may be reused at once.

        `step` is an int, or an int64 array of one element that a graph's replay reads anew. It must
        be given.
        """
        gpu = self._native.submit({"logits": logits, **inputs}, *step_name(step, layer))
        self._gpu = max(self._gpu, gpu)
        if (hidden_states := inputs.get("hidden_states")) is not None:
            self._shape = tuple(hidden_states.shape)
            if type(self._like) is not type(hidden_states):
                self._like = arrays.empty_as(hidden_states, (0,))

    def receive(self, *, out: Array | None = None, latest: bool = False) -> Array:
        """The owner's reply to the last hidden states, in a new array or in `out`.

        If none comes it is NaN, and the step fails with TimeoutError, or ConnectionError if the
        owner has gone. If an earlier step has not been received it is refused, unless `latest` says
        that the last step is meant.

        A new array is torch's or CuPy's if they were, and otherwise NumPy's, on the host.
        """
        if out is None and self._like is not None:
            out = arrays.empty_as(self._like, self._shape)
        stream = arrays.stream_of(out, self._gpu) if self._gpu >= 0 else 0
        self._native.receive(out, stream, bool(latest))
        return out

    def check(self) -> None:
        """Waits for the current stream, and raises if a step has failed since it last raised."""
        self._native.check(self._stream())

    def _stream(self) -> int:
        return arrays.stream_of(self._like, self._gpu) if self._gpu >= 0 else 0

    def rejoin(self, ticket: str) -> None:
        """Moves to a lane of the same shape, as when its owner has restarted.

        Captured graphs move with it. It waits for its GPU, where no graph of this source may be
        running but on torch's current stream.
        """
        stream = arrays.current_stream(self._gpu) if self._gpu >= 0 else 0
        self._native.rejoin(self._router, _checked(ticket), stream)

    def give_up(self) -> None:
        """From any thread: takes an exchange's owner to have gone, until `rejoin`."""
        self._native.give_up()

    def stats(self) -> SourceStats:
        return SourceStats(*self._native.stats())


def _checked(ticket: str) -> str:
    if not isinstance(ticket, str):
        raise ValueError(f"ticket must be a string, got {type(ticket).__name__}")
    return ticket
