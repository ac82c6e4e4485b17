"""The plugins' environment variables."""

import dataclasses
import logging
import os
from collections.abc import Callable
from typing import TypeVar

STAGES = ("gate", "topk", "quantize", "alignment", "combine")
_MODES = ("local", "lane", "shadow")
_SYNONYMS = {"1": "local", "0": "", "off": "", "layout": "alignment", "permute": "alignment"}
# Those of ./run, its tests and the deployment files.
_NOT_A_PLUGINS = tuple(
    f"MOEROUTE_{name}"
    for name in ("SERVER", "GPU", "UID", "MICROMAMBA_RELEASES", "TEST_GPUS", "TEST_BUILDS")
)
_consulted = set(_NOT_A_PLUGINS)

_Number = TypeVar("_Number", int, float)


@dataclasses.dataclass(frozen=True)
class Settings:
    mode: str
    server: str | None = None
    lane_tokens: int = 128
    timeout_ms: float = 5.0
    leave: frozenset[str] = frozenset()


def warn_of_unused(log: logging.Logger) -> None:
    """Once a plugin has read all that matters to it."""
    unused = [
        name for name in os.environ if name.startswith("MOEROUTE_") and name not in _consulted
    ]
    for name in sorted(unused):
        if text(name):
            log.warning("moeroute does not know %r, or it has no effect with these settings", name)


def text(name: str) -> str:
    _consulted.add(name)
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


def port_or_address(name: str, more: int = 0) -> str:
    """[HOST:]PORT, with `more` added to the port."""
    if not (value := text(name)):
        return ""
    host, colon, port = value.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) <= 65_535 - more:
        raise ValueError(f"{name} must be HOST:PORT or PORT, got {value!r}")
    return f"{host}{colon}{int(port) + more}"


def metrics() -> str:
    name = "MOEROUTE_METRICS"
    return text(name) if text(name).startswith("unix:") else port_or_address(name)


def eplb() -> bool:
    return switch("MOEROUTE_EPLB") | bool(eplb_placement())


def eplb_placement() -> str:
    return text("MOEROUTE_EPLB_PLACEMENT")


def mode_in(name: str) -> str:
    """Empty if it is off."""
    given = text(name)
    if (mode := _SYNONYMS.get(given, given)) not in ("", *_MODES):
        raise ValueError(f"{name} must be one of ({', '.join(_MODES)}, 1, 0, off), got {given!r}")
    return mode


def stages_left() -> frozenset[str]:
    given = text("MOEROUTE_LEAVE")
    stages = frozenset(_SYNONYMS.get(each, each) for each in given.replace(",", " ").split())
    if not stages <= set(STAGES):
        raise ValueError(f"MOEROUTE_LEAVE must list some of ({', '.join(STAGES)}), got {given!r}")
    return stages


def read(name: str) -> Settings | None:
    """Those of the variable `name`, or None. A lane may open late, so all are checked here."""
    if not (mode := mode_in(name)):
        return Settings("counting") if metrics() else None
    metrics()
    if mode != "lane":
        return Settings(mode, leave=stages_left())
    return Settings(
        mode,
        unix_address(f"{name}_SERVER") or None,
        _up_to(65_536, f"{name}_LANE_TOKENS", int, Settings.lane_tokens),
        _up_to(10_000, f"{name}_TIMEOUT_MS", float, Settings.timeout_ms),
        stages_left(),
    )
