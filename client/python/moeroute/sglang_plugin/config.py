"""The setting and the logger that are SGLang's alone."""

import logging

from .._engine import settings

LOG = logging.getLogger("sglang.plugins.moeroute")


def read() -> settings.Settings | None:
    """None if no layer is to be served or counted."""
    if settings.text("MOEROUTE_SGLANG") not in ("", "0", "off", "1", "local", "shadow"):
        raise ValueError(
            "MOEROUTE_SGLANG must be one of (local, shadow, 1, 0, off), got "
            f"{settings.text('MOEROUTE_SGLANG')!r}"
        )
    return settings.read("MOEROUTE_SGLANG")
