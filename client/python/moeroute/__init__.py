"""Mixture-of-Experts routing, in this process or in a server."""

from . import _native
from ._api.config import RouterConfig
from ._api.lane import Lane, LaneStats
from ._api.plan import Plan
from ._api.providers import local, providers
from ._api.results import Routes
from ._api.router import Router, connect
from ._api.server import Server, serve
from ._api.source import Source, SourceStats
from ._api.tls import Tls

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
