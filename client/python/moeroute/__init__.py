"""Mixture-of-Experts routing, in this process or in a server."""

from ._config import RouterConfig
from ._lane import Lane, LaneStats, Source, SourceStats
from ._plan import Plan
from ._results import Routes
from ._router import Router, connect, local
from ._server import Server, serve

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
    "connect",
    "local",
    "serve",
]
