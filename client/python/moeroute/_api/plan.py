from typing import Unpack

from .. import _native
from .arrays import Array, current_stream
from .keywords import Constants, Inputs, run_route
from .out import Out
from .results import Routes


class Plan:
    """A `route` whose parameters and constants were checked once and copied. See `Router.plan`.

    A CUDA graph that captures it keeps its memory.
    """

    def __init__(self, native: _native.Plan) -> None:
        self._native = native

    def route(
        self, logits: Array | None = None, *, out: Routes | Out = None, **inputs: Unpack[Inputs]
    ) -> Routes:
        """Takes logits or its gate's `hidden_states`: any rows of its dtype, on any device."""
        return run_route(self._native.run, {"logits": logits, **inputs}, out)

    def update(self, *, bias: Array | None = None, **constants: Unpack[Constants]) -> None:
        """Replaces constants by others of the same dtype and shape, or a placement by any.

        Call it between steps. Calls queued on torch's current stream before this see the old
        values; later calls and graph replays see the new. TimeoutError says that a server has not
        answered: the update holds, and the server gets it before it routes by this plan again.
        """
        self._native.update({"bias": bias, **constants}, current_stream())
