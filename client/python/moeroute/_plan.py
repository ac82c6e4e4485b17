from typing import Unpack

from . import _native
from ._arrays import Array, current_stream
from ._out import Out
from ._results import Routes
from ._stages import Constants, Inputs, run_route


class Plan:
    """A `route` whose parameters and constants were checked once and copied. See `Router.plan`.

    Keep it for as long as any CUDA graph that captured it.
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
