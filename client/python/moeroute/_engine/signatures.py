"""Whether an engine's function is the one that a hook was written for."""

import inspect
from typing import Any


def signature_mismatch(owner: Any, name: str, parameters: str) -> str:
    """Why it cannot be wrapped, if so. `parameters` may end with dots."""
    function = getattr(owner, name, None)
    if function is None:
        return f"{owner.__name__} has no {name}"
    found = ", ".join(inspect.signature(function).parameters)
    first, dots, _ = parameters.partition(", ...")
    if found == first or (dots and found.startswith(f"{first}, ")):
        return ""
    return f"{owner.__name__}.{name} must take ({parameters}), got ({found})"
