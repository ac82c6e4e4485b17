"""Mixture-of-Experts routing, in this process or in a server."""

from . import _native
from ._config import RouterConfig
from ._lane import Lane, LaneStats
from ._plan import Plan
from ._providers import local, providers
from ._results import Routes
from ._router import Router, connect
from ._server import Server, serve
from ._source import Source, SourceStats
from ._tls import Tls

__version__ = _native.version

__all__ = [
    "Lane",
    "LaneStats",
    "Plan",
    "Router",
    "RouterConfig",
    "Routes",
    "Server",
    "Source",
    "SourceStats",
    "Tls",
    "connect",
    "local",
    "providers",
    "serve",
]
