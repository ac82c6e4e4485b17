"""The plugin's environment variables."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeVar

LOGGER = "vllm.plugins.moeroute"  # vLLM shows only loggers below its own.

_MODES = ("local", "lane", "shadow")
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_Number = TypeVar("_Number", int, float)


@dataclasses.dataclass(frozen=True)
class Settings:
    mode: str
    server: str | None = None
    lane_tokens: int = 128
    timeout_ms: float = 5.0


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def number(name: str, parse: Callable[[str], _Number], default: _Number) -> _Number:
    text = _text(name)
    try:
        return parse(text) if text else default
    except ValueError:
        rule = "a whole number" if parse is int else "a number"
        raise ValueError(f"{name} must be {rule}, got {text!r}") from None


def _up_to(most: int, name: str, parse: Callable[[str], _Number], default: _Number) -> _Number:
    value = number(name, parse, default)
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be between 1 and {most}, got {value}")
    return value


def _server(name: str) -> str:
    if (server := _text(name)) and not server.startswith("unix:"):
        raise ValueError(f"{name} must be unix:PATH, got {server!r}")
    return server


def _switch(name: str) -> bool:
    if (text := _text(name)) not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {text!r}")
    return text == "1"


def eplb() -> bool:
    return _switch("MOEROUTE_EPLB") or bool(eplb_placement())


def eplb_placement() -> str:
    return _text("MOEROUTE_EPLB_PLACEMENT")


def afd() -> bool:
    return _switch("MOEROUTE_AFD")


def afd_server() -> str:
    return _server("MOEROUTE_AFD_SERVER")


def afd_metrics(rank: int) -> str:
    """Where that FFN worker's own server has its metrics, if anywhere."""
    if not (text := _text("MOEROUTE_AFD_METRICS")):
        return ""
    host, colon, port = text.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) <= 65_535 - rank:
        raise ValueError(f"MOEROUTE_AFD_METRICS must be HOST:PORT or PORT, got {text!r}")
    if server := afd_server():
        raise ValueError(
            "MOEROUTE_AFD_METRICS must not be set with MOEROUTE_AFD_SERVER, whose server has "
            f"--metrics, got {text!r} and {server!r}"
        )
    return f"{host}{colon}{int(port) + rank}"


def read() -> Settings | None:
    """None if the plugin is off. A lane may open much later, so its settings are checked here."""
    mode = _text("MOEROUTE_VLLM")
    if afd():
        if mode not in ("", "local"):
            raise ValueError(
                f"MOEROUTE_VLLM must be local or unset with MOEROUTE_AFD=1, got {mode!r}"
            )
        afd_server()
        afd_metrics(0)
        return Settings("local")
    if not mode:
        return None
    if mode not in _MODES:
        raise ValueError(f"MOEROUTE_VLLM must be one of ({', '.join(_MODES)}), got {mode!r}")
    if mode != "lane":
        return Settings(mode)
    return Settings(
        mode,
        _server("MOEROUTE_VLLM_SERVER") or None,
        _up_to(65_536, "MOEROUTE_VLLM_LANE_TOKENS", int, Settings.lane_tokens),
        _up_to(10_000, "MOEROUTE_VLLM_TIMEOUT_MS", float, Settings.timeout_ms),
    )


def pass_to_ray() -> None:
    """Ray's actors inherit only the variables that vLLM is told to copy."""
    prefixes = {each.strip() for each in _text(_RAY_PREFIXES).split(",")} - {""}
    os.environ[_RAY_PREFIXES] = ",".join(sorted(prefixes | {"MOEROUTE_", "AFD_BENCHMARK_"}))
