"""Routes a model of Hugging Face transformers through moeroute. See docs/models.md."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, Self

from torch import nn

from . import Router, RouterConfig
from ._transformers.passes import Passes
from ._transformers.recording import Recording
from ._transformers.replay import Replay, Sizes
from ._transformers.routers import routing_method
from ._transformers.stand_in import StandIn
from ._transformers.trial import Unfit

__all__ = ["Handle", "Recording", "Replay", "use"]


class Handle:
    """What `use` has done. As a context manager it is undone at the end."""

    def __init__(self, stand_ins: list[StandIn], passes: Passes, why_partial: str) -> None:
        self._stand_ins, self._passes, self._why_partial = stand_ins, passes, why_partial

    @contextlib.contextmanager
    def _block(self, name: str, value: Any) -> Iterator[None]:
        if self._why_partial:
            raise ValueError(
                f"every router must be moeroute's for a {name}, got {self._why_partial}"
            )
        if not self._stand_ins:
            raise ValueError(
                f"the handle must be in use for a {name}, got one that has been removed"
            )
        if getattr(self._passes, name):
            raise ValueError(f"a model must have one {name} at a time, got a second")
        setattr(self._passes, name, value)
        self._passes.update()
        try:
            yield
        finally:
            setattr(self._passes, name, None)
            self._passes.update()

    @contextlib.contextmanager
    def record(self) -> Iterator[Recording]:
        """Keeps the experts of one batch: of a forward pass, or of all the steps of `generate`."""
        with contextlib.closing(Recording()) as recording, self._block("recording", recording):
            yield recording

    @contextlib.contextmanager
    def replay(self, ids: Any) -> Iterator[Replay]:
        """Has each pass in the block take those experts, with weights from its own logits.

        `ids` are a recording's, or what vLLM or SGLang has returned for a request, or a list of
        those with one for each sequence. A token without any is routed afresh.
        """
        layers = self._passes.stand_ins
        for each in layers:
            each.follow_settings()
        numbers = [place if each.layer is None else each.layer for place, each in enumerate(layers)]
        topks, experts = (
            [each.config.topk for each in layers],
            min(each.config.num_experts for each in layers),
        )
        replay = Replay(
            ids, Sizes(numbers, max(self._passes.layers, numbers[-1] + 1), topks, experts)
        )
        with self._block("replay", replay):
            yield replay

    def remove(self) -> None:
        """Gives the model its own routers again."""
        self._passes.remove()
        while self._stand_ins:
            self._stand_ins.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _body_of(model: nn.Module, name: str) -> str:
    """The name of the nearest model around a module. A model's parts may route differently."""
    parts = name.split(".")
    around = [".".join(parts[:end]) for end in range(len(parts) - 1, -1, -1)]
    return next(
        (each for each in around if hasattr(model.get_submodule(each), "get_input_embeddings")), ""
    )


def _fields_for(model: nn.Module, name: str) -> dict[str, Any]:
    config: Any = model.get_submodule(_body_of(model, name)).config
    return dict(config.to_dict())


def _unrecognised(model: nn.Module, routers: list[str]) -> Iterator[str]:
    """In layers that have experts by the config and no known router, what looks like one."""
    stacks = {match[1]: name for name in routers if (match := re.match(r"(.*?)\.\d+\.", name))}
    for stack, router in stacks.items():
        fields = _fields_for(model, router)
        for number, layer in model.get_submodule(stack).named_children():
            name = f"{stack}.{number}"
            if any(each.startswith(f"{name}.") for each in routers):
                continue
            with contextlib.suppress(ValueError):
                RouterConfig.from_dict(fields, int(number))
                alike = (
                    each for each, _ in layer.named_modules() if re.search("(router|gate)$", each)
                )
                yield f"{name}.{next(alike, '')}".rstrip(".")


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
            stand_ins.append(StandIn(name, module, config, router, _layer_of(name)))
        except (Unfit, ValueError) as error:
            left[name] = str(error)
    for name in _unrecognised(model, [*(each.name for each in stand_ins), *left]):
        left[name] = (
            f"moeroute does not recognise a {type(model.get_submodule(name)).__name__} as a router"
        )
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
    # Of a model with several parts, such as one that also speaks, the first is recorded.
    body = _body_of(model, stand_ins[0].name)
    own = [each for each in stand_ins if _body_of(model, each.name) == body]
    layers = _fields_for(model, stand_ins[0].name).get("num_hidden_layers", 0)
    partial = (
        f"{name}, where {reason}" for name, reason in left.items() if _body_of(model, name) == body
    )
    return Handle(stand_ins, Passes(model.get_submodule(body), own, layers), next(partial, ""))


def _layer_of(name: str) -> int | None:
    number = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(number[1]) if number else None
