"""The vLLM plugin. It does nothing until a setting turns it on; see docs/vllm.md."""

import os
import sys
from typing import Any

__all__ = ["refresh", "register", "report"]

_MODES = ("local", "lane", "shadow")


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once."""
    if mode := os.environ.get("MOEROUTE_VLLM", "").strip():
        if mode not in _MODES:
            raise ValueError(f"MOEROUTE_VLLM must be one of ({', '.join(_MODES)}), got {mode!r}")
        from . import _runner

        _runner.register(mode)
    if os.environ.get("VLLM_MOE_ROUTING_SIMULATION_STRATEGY") in (
        "moeroute_balanced",
        "afd_balanced",
    ):
        from . import _balanced

        _balanced.register()


def report(worker: Any = None) -> dict[str, dict[str, Any]]:
    """By layer: why it is not served, if so, and in shadow mode its counts of tokens.

    `worker` is not used. It lets `LLM.collective_rpc` call this.
    """
    runner = sys.modules.get(f"{__name__}._runner")
    return dict(runner.report()) if runner else {}


def refresh(worker: Any = None) -> None:
    """Gives the lanes the weights that have been reloaded. `worker` is as for `report`."""
    if lanes := sys.modules.get(f"{__name__}._lanes"):
        lanes.refresh_all()
