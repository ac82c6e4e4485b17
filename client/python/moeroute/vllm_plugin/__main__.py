"""For `moeroute doctor`: exits with the reason, if vLLM would not use the plugin."""

import os
import sys

from . import config


def _reason() -> str:
    if (chosen := config.read()) is None or chosen.mode == "counting":
        return "MOEROUTE_VLLM is not set"
    from vllm.plugins import load_general_plugins

    from . import hooks

    load_general_plugins()
    if hooks.are_installed():
        return hooks.why_unfit()
    return f"it has not loaded the plugin, and VLLM_PLUGINS is {os.environ.get('VLLM_PLUGINS')!r}"


sys.exit(_reason() or None)
