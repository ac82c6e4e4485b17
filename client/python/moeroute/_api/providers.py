"""Whose kernels a local router runs."""

import importlib.util
from pathlib import Path

from .. import _native
from .router import Router


def _vllm_kernels() -> Path | None:
    """Found without importing vLLM, which takes seconds."""
    spec = importlib.util.find_spec("vllm")
    folders = (spec and spec.submodule_search_locations) or []
    return next((file for folder in folders for file in Path(folder).glob("_moe_C*.so")), None)


def providers() -> list[str]:
    """Those that are installed."""
    return ["native", *(["vllm"] if _vllm_kernels() else [])]


def local(provider: str = "native") -> Router:
    """A router that runs in this process, on the device that holds the arrays.

    The provider "vllm" runs three of the operators on the installed vLLM's own CUDA kernels.
    """
    if provider == "native":
        return Router(_native.local())
    if provider == "vllm" and (kernels := _vllm_kernels()):
        from ..vllm_plugin.provider import VllmRouter

        return VllmRouter(kernels)
    raise ValueError(f"provider must be one at hand ({', '.join(providers())}), got {provider!r}")
