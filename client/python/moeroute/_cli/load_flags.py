"""The flags by which a command is given the experts' load."""

import argparse
from pathlib import Path

from .._files import loads, models, writing
from . import server_flags
from .activity import Activity


def declare_servers(command: argparse.ArgumentParser, default: str) -> None:
    server_flags.declare(command, f"{default}; several are added up", several=True)
    command.add_argument("--model", metavar="NAME", help="which of a server's models")
    command.add_argument("--experts", type=int, help="only layers with this many experts")


def activity(given: argparse.Namespace) -> Activity:
    return Activity.read(given.server, server_flags.tls(given), given.model, given.experts)


def declare(command: argparse.ArgumentParser, needs_config: bool) -> None:
    for flag, meaning in (
        ("--load", "a dump of SGLang's recorder, top's export, or any [layers, experts]"),
        ("--routes", "vLLM's routed experts, as arrays or as its server's replies"),
    ):
        command.add_argument(flag, action="append", default=[], metavar="FILE", help=meaning)
    declare_servers(command, "the default socket, if no file is given")
    command.add_argument(
        "--config", type=Path, required=needs_config, help="the model's config.json"
    )


def refuse_own_input(flag: str, out: Path | None, given: argparse.Namespace) -> None:
    inputs = [(f"--{name}", each) for name in ("load", "routes") for each in getattr(given, name)]
    writing.refuse_own_input(flag, out, [*inputs, ("--config", given.config and str(given.config))])


def read(given: argparse.Namespace) -> tuple[list[loads.Load], models.Model | None]:
    """A load for each file, and one for all the servers' recent routes."""
    model = None if given.config is None else models.read(given.config)
    experts = model.experts if model else given.experts
    if given.routes and not experts:
        raise ValueError("--config or --experts must be given with --routes, got neither")
    found = [
        *map(loads.read, given.load),
        *(loads.read_routes(each, experts) for each in given.routes),
    ]
    if given.server or not found:
        found.append(activity(given).load(recent=True))
    return [each.of(model) if model else each for each in found], model
