"""The caller's own outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from .arrays import Array

Out = Sequence[Array | None] | Mapping[str, Array | None] | None


def name_outputs(arguments: dict[str, Any], names: Sequence[str]) -> None:
    """Turns the argument "out", which is in the order of `names` or by name, into a dict."""
    out = arguments["out"]
    if out is not None and not isinstance(out, Mapping):
        if not isinstance(out, Sequence) or len(out) > len(names):
            raise ValueError(
                f"out must be a sequence or a mapping of ({', '.join(names)}), "
                f"got {type(out).__name__}"
                + (f" of {len(out)}" if isinstance(out, Sequence) else "")
            )
        out = dict(zip(names, out, strict=False))
    given = arguments["out"] = {
        name: each for name, each in (out or {}).items() if each is not None
    }
    if arguments.get("ids_dtype", "") is None:
        arguments["ids_dtype"] = getattr(given.get("ids"), "dtype", None)
