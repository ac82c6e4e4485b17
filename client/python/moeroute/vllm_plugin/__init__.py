"""The vLLM plugin. It does nothing until a setting turns it on; see docs/vllm.md."""

import logging
import os
import sys
from typing import Any

from . import _afd, _settings

__all__ = ["refresh", "register", "report"]


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once."""
    if settings := _settings.read():
        _settings.pass_to_ray()
        try:
            from . import _hooks
        except ImportError as error:
            if not (error.name or "").startswith("vllm"):
                raise
            logging.getLogger(_settings.LOGGER).warning(
                "moeroute serves no layer, as it does not fit this vLLM: %s", error
            )
        else:
            _hooks.install(settings.mode)
            if _settings.afd():
                _afd.register()
    if _settings.eplb():
        from . import _eplb

        _settings.pass_to_ray()
        _eplb.register()
    if os.environ.get("VLLM_MOE_ROUTING_SIMULATION_STRATEGY") in (
        "moeroute_balanced",
        "afd_balanced",
    ):
        from . import _balanced

        _settings.pass_to_ray()
        _balanced.register()


def report(worker: Any = None) -> dict[str, dict[str, Any]]:
    """By layer, in this process: which stages moeroute runs, why not the others, and its counts.

    `worker` is not used. vLLM's workers have this as their method `moeroute_report`.
    """
    runner = sys.modules.get(f"{__name__}._runner")
    return dict(runner.report()) if runner else {}


def refresh(worker: Any = None) -> None:
    """Gives the lanes the weights that have been reloaded. It is a worker's `moeroute_refresh`."""
    for name in ("_lanes", "_afd.connector"):
        if module := sys.modules.get(f"{__name__}.{name}"):
            module.refresh_all()
