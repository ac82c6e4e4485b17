"""For `moeroute doctor`: whether each engine that is installed would use moeroute."""

import importlib.util
import subprocess
import sys
from typing import NamedTuple


class _Engine(NamedTuple):
    name: str
    package: str
    probe: str  # A module that exits with the reason why not.
    cure: str
    use: str = "use"


_ENGINES = (
    _Engine(
        "vLLM",
        "vllm",
        "vllm_plugin",
        "Set MOEROUTE_VLLM=1, with a release that docs/vllm.md names.",
    ),
    _Engine(
        "SGLang",
        "sglang",
        "sglang_plugin",
        "Set MOEROUTE_SGLANG=1, with the release that docs/sglang.md names.",
    ),
    _Engine(
        "afd-plugin",
        "afd_plugin",
        "vllm_plugin.afd",
        "Set MOEROUTE_AFD=1, with the releases that docs/afd.md names.",
        "exchange through",
    ),
)


def _examine(engine: _Engine) -> tuple[str, str, str]:
    if importlib.util.find_spec(engine.package) is None:
        return "ok", "not installed", ""
    # In a process of its own, as plugins change the one that loads them.
    command = [sys.executable, "-m", f"moeroute.{engine.probe}"]
    asked = subprocess.run(command, capture_output=True, text=True, check=False)
    if asked.returncode == 0:
        return "ok", f"installed, and would {engine.use} moeroute", ""
    reason = (asked.stderr.strip() or "it gave no reason").splitlines()[-1]
    return "limited", f"installed, but would not use moeroute: {reason}", engine.cure


def examine() -> list[tuple[str, str, str, str]]:
    return [(each.name, *_examine(each)) for each in _ENGINES]
