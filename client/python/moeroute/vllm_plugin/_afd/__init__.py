"""afd-plugin's connector on moeroute's exchanges. See docs/afd.md."""

import logging

from .. import _settings

CONNECTOR = "P2pNcclAFDConnector"  # afd-plugin refuses a name that it does not know.


def obstacle() -> str:
    try:
        from . import connector
    except ImportError as error:
        if not (error.name or "").startswith(("vllm", "afd_plugin")):
            raise
        return str(error)
    return connector.misfit()


def register() -> None:
    if reason := obstacle():
        logging.getLogger(_settings.LOGGER).warning(
            "moeroute carries no tokens, as it finds no afd-plugin that it fits: %s", reason
        )
        return
    from afd_plugin.connectors import AFDConnectorFactory

    AFDConnectorFactory.register_connector(
        CONNECTOR, f"{__name__}.connector", "Connector", replace=True
    )
