import os
from collections.abc import Callable
from typing import TypeVar

_Number = TypeVar("_Number", int, float)


def number(name: str, parse: Callable[[str], _Number], default: _Number) -> _Number:
    """From the environment."""
    text = os.environ.get(name, "").strip()
    try:
        return parse(text) if text else default
    except ValueError:
        rule = "a whole number" if parse is int else "a number"
        raise ValueError(f"{name} must be {rule}, got {text!r}") from None
