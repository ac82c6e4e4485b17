"""The numbers that name and size a lane's steps, in the form that the bindings take."""

import operator
from typing import Any

from .arrays import Array


def as_int(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or abs(number := operator.index(value)) >= 2**63:
        raise ValueError(f"{name} must be an int, got {value!r}")
    return number


def step_name(step: Any, layer: int | None) -> tuple[int | Array | None, int]:
    if layer is not None and as_int("layer", layer) < 0:
        raise ValueError(f"layer must be at least 0, got {layer}")
    number = -1 if layer is None else operator.index(layer)
    if step is None:
        return None, number
    if not hasattr(step, "__dlpack__"):
        return as_int("step", step), number
    return step[None] if step.ndim == 0 else step, number
