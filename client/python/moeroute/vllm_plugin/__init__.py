"""The vLLM plugin. It does nothing until a setting turns it on; see docs/vllm.md."""

import os
from typing import Any

from .._engine import settings
from . import afd, config

__all__ = ["refresh", "register", "report"]


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once."""
    if chosen := config.read():
        config.pass_to_ray()
        try:
            from . import hooks
        except ImportError as error:
            if not (error.name or "").startswith("vllm"):
                raise
            config.LOG.warning("moeroute serves no layer, as it does not fit this vLLM: %s", error)
        else:
            hooks.install(chosen.mode)
            if config.afd():
                afd.register()
    if settings.eplb():
        from . import eplb

        config.pass_to_ray()
        eplb.register()
    if os.environ.get("VLLM_MOE_ROUTING_SIMULATION_STRATEGY") in (
        "moeroute_balanced",
        "afd_balanced",
    ):
        from . import balanced

        config.pass_to_ray()
        balanced.register()
    settings.warn_of_unused(config.LOG)


def report(worker: Any = None) -> dict[str, dict[str, Any]]:
    """By layer, in this process: which stages moeroute runs, why not the others, and its counts.

    `worker` is not used. vLLM's workers have this as their method `moeroute_report`.
    """
    from .._engine import layer

    return layer.report()


def refresh(worker: Any = None) -> None:
    """Gives the lanes the weights that have been reloaded. It is a worker's `moeroute_refresh`."""
    from .._engine.layer import Layer

    for layer in Layer.by_name.values():
        layer.refresh()
