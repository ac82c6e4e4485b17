"""The plugins' environment variables."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeVar

_MODES = ("local", "lane", "shadow")

_Number = TypeVar("_Number", int, float)


@dataclasses.dataclass(frozen=True)
class Settings:
    mode: str
    server: str | None = None
    lane_tokens: int = 128
    timeout_ms: float = 5.0


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def number(name: str, parse: Callable[[str], _Number], default: _Number) -> _Number:
    value = text(name)
    try:
        return parse(value) if value else default
    except ValueError:
        rule = "a whole number" if parse is int else "a number"
        raise ValueError(f"{name} must be {rule}, got {value!r}") from None


def _up_to(most: int, name: str, parse: Callable[[str], _Number], default: _Number) -> _Number:
    value = number(name, parse, default)
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be between 1 and {most}, got {value}")
    return value


def unix_address(name: str) -> str:
    if (server := text(name)) and not server.startswith("unix:"):
        raise ValueError(f"{name} must be unix:PATH, got {server!r}")
    return server


def switch(name: str) -> bool:
    if (value := text(name)) not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {value!r}")
    return value == "1"


def eplb() -> bool:
    return switch("MOEROUTE_EPLB") or bool(eplb_placement())


def eplb_placement() -> str:
    return text("MOEROUTE_EPLB_PLACEMENT")


def read(name: str) -> Settings | None:
    """Those of the variable `name`, or None. A lane may open late, so all are checked here."""
    mode = text(name)
    if not mode:
        return None
    if mode not in _MODES:
        raise ValueError(f"{name} must be one of ({', '.join(_MODES)}), got {mode!r}")
    if mode != "lane":
        return Settings(mode)
    return Settings(
        mode,
        unix_address(f"{name}_SERVER") or None,
        _up_to(65_536, f"{name}_LANE_TOKENS", int, Settings.lane_tokens),
        _up_to(10_000, f"{name}_TIMEOUT_MS", float, Settings.timeout_ms),
    )
