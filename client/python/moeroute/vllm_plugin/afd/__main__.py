"""For `moeroute doctor`: exits with the reason, if afd-plugin would not use the connector."""

import os
import sys

from .. import config
from . import CONNECTOR, why_unsupported


def _reason() -> str:
    if not config.afd():
        return "MOEROUTE_AFD is not 1"
    if reason := why_unsupported():
        return reason
    from afd_plugin.connectors import AFDConnectorFactory
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    module = AFDConnectorFactory.get_connector_class(CONNECTOR).__module__
    if module.startswith("moeroute."):
        return ""
    return f"its connector is {module}'s, and VLLM_PLUGINS is {os.environ.get('VLLM_PLUGINS')!r}"


sys.exit(_reason() or None)
