"""The settings and the logger that are vLLM's alone."""

import logging
import os

from .._engine import settings

LOG = logging.getLogger("vllm.plugins.moeroute")  # vLLM shows only loggers below its own.
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def afd() -> bool:
    return settings.switch("MOEROUTE_AFD")


def afd_server() -> str:
    return settings.unix_address("MOEROUTE_AFD_SERVER")


def afd_metrics(rank: int) -> str:
    """Where that FFN worker's own server has its metrics, if anywhere."""
    value = settings.port_or_address("MOEROUTE_AFD_METRICS", rank)
    if value and (server := afd_server()):
        raise ValueError(
            "MOEROUTE_AFD_METRICS must not be set with MOEROUTE_AFD_SERVER, whose server has "
            f"--metrics, got {value!r} and {server!r}"
        )
    return value


def read() -> settings.Settings | None:
    """None if the plugin is off."""
    if not afd():
        return settings.read("MOEROUTE_VLLM")
    if (mode := settings.mode_in("MOEROUTE_VLLM")) not in ("", "local"):
        raise ValueError(f"MOEROUTE_VLLM must be local or unset with MOEROUTE_AFD=1, got {mode!r}")
    afd_server()
    afd_metrics(0)
    settings.metrics()
    return settings.Settings("local", leave=settings.stages_left())


def pass_to_ray() -> None:
    """Ray's actors inherit only the variables that vLLM is told to copy."""
    prefixes = {each.strip() for each in settings.text(_RAY_PREFIXES).split(",")} - {""}
    os.environ[_RAY_PREFIXES] = ",".join(sorted(prefixes | {"MOEROUTE_", "AFD_BENCHMARK_"}))
