"""The step whose experts a thread is running, for the engine's functions that they call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .layer import Layer
from .step import Step


class _Thread(threading.local):
    running: tuple[Layer, Step] | None = None


_THREAD = _Thread()  # Each micro-batch has a thread.


def now() -> tuple[Layer, Step] | None:
    return _THREAD.running


@contextlib.contextmanager
def step_of(layer: Layer, step: Step) -> Iterator[None]:
    outer, _THREAD.running = _THREAD.running, (layer, step)
    try:
        yield
    finally:
        _THREAD.running = outer


def in_a_step(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper, which takes the engine's function and its arguments.

    `replacement` gets the layer, its step, that call ready to make, and then the arguments.
    """

    def around(stock: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if _THREAD.running is None:
            return stock(*given, **named)
        call = functools.partial(stock, *given, **named)
        return replacement(*_THREAD.running, call, *given, **named)

    return around
