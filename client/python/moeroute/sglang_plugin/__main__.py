"""For `moeroute doctor`: exits with the reason, if SGLang would not use the plugin."""

import os
import sys

from .._engine import settings
from . import hooks


def _reason() -> str:
    if not settings.mode_in("MOEROUTE_SGLANG"):
        return "MOEROUTE_SGLANG is not set"
    if reason := hooks.why_unfit():
        return reason
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if hooks.are_applied():
        return ""
    return (
        f"it has not loaded the plugin, and SGLANG_PLUGINS is {os.environ.get('SGLANG_PLUGINS')!r}"
    )


sys.exit(_reason() or None)
