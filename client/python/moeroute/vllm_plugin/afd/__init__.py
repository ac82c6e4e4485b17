"""afd-plugin's connector on moeroute's exchanges. See docs/afd.md."""

from .. import config

CONNECTOR = "P2pNcclAFDConnector"  # afd-plugin refuses a name that it does not know.


def why_unsupported() -> str:
    try:
        from . import connector
    except ImportError as error:
        if not (error.name or "").startswith(("vllm", "afd_plugin")):
            raise
        return str(error)
    return connector.why_unsupported()


def register() -> None:
    if reason := why_unsupported():
        config.LOG.warning(
            "moeroute carries no tokens, as it finds no afd-plugin that it fits: %s", reason
        )
        return
    from afd_plugin.connectors import AFDConnectorFactory

    from . import connector

    connector.install()
    AFDConnectorFactory.register_connector(
        CONNECTOR, f"{__name__}.connector", "Connector", replace=True
    )
