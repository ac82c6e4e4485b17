"""Finds the routing stretches in a torch profiler's timeline of an engine's steps."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

NORM = "(?i)^(?!triton_poi).*(rms_?norm|rsqrt)"  # Inductor also names a later padding after it.
EXPERT_GEMM = r"fused_moe_kernel|marlin_moe|_matmul_ogs|\bhumming<|GemmType\)[125]"


class Stretch(NamedTuple):
    """From the end of one kernel to the start of another."""

    us: float
    kernels: list[tuple[float, float, str]]  # Those that start in it: start, microseconds, name.

    @property
    def until_idle_us(self) -> float:
        """The second kernel may start early, and then waits for those before it."""
        return max([self.us, *(at + us for at, us, _ in self.kernels)])

    def lines(self) -> list[str]:
        return [f"{'':14}at {at:5.1f} for {us:5.1f}  {name[:70]}" for at, us, name in self.kernels]


class Ends(NamedTuple):
    """Patterns for the names of those two kernels."""

    opening: str = NORM
    closing: str = EXPERT_GEMM


def stretches(events: list[dict[str, Any]], ends: Ends) -> list[Stretch]:
    """`events` are a Chrome trace's. If it has graph replays, only their kernels count."""
    replays = {
        each["args"]["correlation"] for each in events if "GraphLaunch" in each.get("name", "")
    }
    on_gpu = [
        each
        for each in events
        if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
        and (not replays or each["args"].get("correlation") in replays)
    ]
    found: list[Stretch] = []
    between: list[tuple[float, float, str]] = []
    opened = None
    for event in sorted(on_gpu, key=lambda each: each["ts"]):
        if re.search(ends.opening, event["name"]):
            opened, between = event["ts"] + event["dur"], []
        elif opened is not None and re.search(ends.closing, event["name"]):
            found.append(Stretch(event["ts"] - opened, between))
            opened = None
        elif opened is not None:
            between.append((event["ts"] - opened, event["dur"], event["name"]))
    return found


class Profile:
    """It runs from when it is made."""

    def __init__(self) -> None:
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def medians(self, *kinds: Ends) -> list[Stretch | None]:
        """Ends it. None where it has no such stretch."""
        torch.cuda.synchronize()
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(file))
            events = json.loads(file.read_text(errors="replace"))["traceEvents"]
        found = [sorted(stretches(events, ends)) for ends in kinds]
        return [each[len(each) // 2] if each else None for each in found]
