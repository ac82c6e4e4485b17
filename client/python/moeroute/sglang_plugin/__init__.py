"""The SGLang plugin. It does nothing until a setting turns it on; see docs/sglang.md."""

from .._engine import settings
from . import config


def register() -> None:
    """SGLang calls this in each of its processes."""
    try:
        chosen = config.read()
        if chosen or settings.eplb():
            from . import hooks

            hooks.install(chosen)
    except (OSError, ValueError) as error:
        # SGLang would log any other exception, and serve without the plugin.
        raise SystemExit(f"moeroute: {error}") from None
    settings.warn_of_unused(config.LOG)
