"""Routes a model of Hugging Face transformers through moeroute. See docs/models.md."""

import re
import warnings
from typing import Any, Self

from torch import nn

from . import Router, RouterConfig
from ._transformers.stand_in import StandIn, Unfit, routing_method

__all__ = ["Handle", "use"]


class Handle:
    """What `use` has done. As a context manager it is undone at the end."""

    def __init__(self, stand_ins: list[StandIn]) -> None:
        self._stand_ins = stand_ins

    def remove(self) -> None:
        """Gives the model its own routers again."""
        while self._stand_ins:
            self._stand_ins.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _fields_for(model: nn.Module, name: str) -> dict[str, Any]:
    """Those of the nearest model around a module, since a model's parts may route differently."""
    parts = name.split(".")
    around = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1))
    config: Any = next(each.config for each in around if hasattr(each, "config"))
    return dict(config.to_dict())


def use(model: nn.Module, router: Router | None = None) -> Handle:
    """From now on the model's routers run in this process's moeroute, or else in `router`.

    Each is first compared with ours on random inputs. One that differs is left alone, with a
    warning, and a model of only those is refused.
    """
    if not isinstance(model, nn.Module) or not hasattr(getattr(model, "config", None), "to_dict"):
        raise ValueError(f"model must be a transformers model, got {type(model).__name__}")
    if not isinstance(router, Router | None):
        raise ValueError(f"router must be a Router or None, got {type(router).__name__}")
    stand_ins, left = [], {}
    for name, module in model.named_modules():
        if not routing_method(module):
            continue
        try:
            config = RouterConfig.from_dict(_fields_for(model, name), _layer_of(name))
            stand_ins.append(StandIn(module, config, router, _layer_of(name)))
        except (Unfit, ValueError) as error:
            left[name] = str(error)
    why = "; ".join(f"{name}: {reason}" for name, reason in list(left.items())[:3])
    if not stand_ins:
        RouterConfig.from_dict(_fields_for(model, ""))  # For a dense model it says so.
        raise ValueError(
            f"model must have a router that moeroute can stand in for, got a "
            f"{type(model).__name__} with none{': ' if why else ''}{why}"
        )
    if left:
        warnings.warn(f"moeroute leaves {len(left)} routers to the model: {why}", stacklevel=2)
    for each in stand_ins:
        each.install()
    return Handle(stand_ins)


def _layer_of(name: str) -> int | None:
    number = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(number[1]) if number else None
