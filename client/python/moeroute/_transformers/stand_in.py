"""What takes the place of one of transformers' routers.

transformers has no hook that runs in place of a module, so the module's method is replaced.
"""

import dataclasses
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .. import Router, RouterConfig
from . import trial
from .passes import Passes, is_recomputing, not_compiled
from .routers import Inputs, parts_of, routing_method
from .trial import Unfit

# The attributes that a user may change later, as the fields of a RouterConfig.
_FIELDS = {
    "topk": ("top_k", "top_k_experts", "moe_top_k", "num_experts_per_tok"),
    "renormalize": ("norm_topk_prob",),
    "routed_scaling_factor": ("routed_scaling_factor", "route_scale"),
    "num_expert_group": ("n_group", "num_group"),
    "topk_group": ("topk_group",),
    "jitter": ("router_jitter_noise",),
    "logit_softcap": ("router_logit_softcapping",),
    "logit_scale": ("output_multiplier",),
}
_FIELD_OF = {name: field for field, names in _FIELDS.items() for name in names}


def _settings_of(module: nn.Module) -> list[tuple[Any, str]]:
    """The plain attributes that its method may read, and what holds each."""
    own = [(each, name) for each in (module, *parts_of(module).values()) for name in vars(each)]
    config = getattr(module, "config", None)
    return [
        (holder, name)
        for holder, name in (*own, *((config, name) for name in _FIELD_OF))
        if isinstance(getattr(holder, name, None), int | float | str)
        and not re.match("_|training$", name)
    ]


class StandIn:
    def __init__(
        self, name: str, module: Any, config: RouterConfig, router: Router | None, layer: int | None
    ) -> None:
        self.name, self.layer, self.config = name, layer, config
        self.passes: Passes | None = None
        self._module, self._router, self._method = module, router, routing_method(module)
        if self._method in vars(module):
            raise Unfit("something has replaced its method already, as `use` or offloading does")
        self._settings = _settings_of(module)
        self._values = self._read_settings()
        self._fit: trial.Fit | None = trial.fit(module, config)

    def install(self) -> Any:
        """Gives what was there."""
        earlier = vars(self._module).get(self._method)
        setattr(self._module, self._method, self)
        return earlier

    def remove(self, earlier: Any = None) -> None:
        if vars(self._module).get(self._method) is self:
            delattr(self._module, self._method)
            if earlier is not None:
                setattr(self._module, self._method, earlier)

    def _read_settings(self) -> list[Any]:
        return [getattr(holder, name) for holder, name in self._settings]

    @not_compiled
    def follow_settings(self) -> None:
        """After a change, such as one of `top_k`, the router is tried again."""
        values = self._read_settings()
        if values == self._values:
            return
        changed = zip(self._settings, values, self._values, strict=True)
        fields = {
            _FIELD_OF[name]: new
            for (_, name), new, old in changed
            if new != old and name in _FIELD_OF
        }
        self.config, self._values = dataclasses.replace(self.config, **fields), values
        try:
            self._fit = trial.fit(self._module, self.config)
        except Unfit as error:
            self._fit = None
            warnings.warn(
                f"moeroute leaves {self.name} to the model, as it has changed: {error}",
                stacklevel=2,
            )

    def __call__(self, *given: Any, **named: Any) -> Any:
        if self._read_settings() != self._values:
            self.follow_settings()
        module, fit = self._module, self._fit
        own_method = getattr(type(module), self._method)
        if fit is None:
            return own_method(module, *given, **named)
        reader, names = fit.reader, [name for name, _ in fit.results]
        arguments = dict(zip(reader.parameters, given, strict=False)) | named
        first = arguments.pop(reader.parameters[-1 if reader.takes_logits else 0])
        is_tracked = self.passes is not None and self.passes.is_tracking
        theirs = own_ids = None
        if fit.trains_otherwise and module.training:
            theirs = own_method(module, *given, **named)
            if not is_tracked and self._router is None:
                return theirs
        inputs = reader.inputs(module, first, *([] if reader.takes_logits else arguments.values()))
        if theirs is not None:
            by_name = dict(zip(names, theirs, strict=True))
            own_ids = (
                by_name["ids"]
                if "ids" in by_name
                else by_name["dense_weights"].topk(self.config.topk).indices
            )
            inputs = inputs._replace(logits=_with_their_noise(inputs.logits, by_name, self.config))
        ids = own_ids
        if is_tracked or self._router is not None:
            ids, is_replayed = self._choose(fit, inputs, own_ids)
            if theirs is not None and not is_replayed:
                return theirs
        results = inputs.logits, *reader.route(inputs, ids)
        return tuple(
            reader.result(name, *results).to(dtype or first.dtype) for name, dtype in fit.results
        )

    @not_compiled
    @torch.no_grad()
    def _choose(
        self, fit: trial.Fit, inputs: Inputs, ids: Tensor | None
    ) -> tuple[Tensor | None, bool]:
        """Its experts, and whether some are replayed. A server counts each route once."""
        passes, topk = self.passes, self.config.topk
        if is_recomputing() and passes and (earlier := passes.recomputed(self)):
            return earlier
        if is_recomputing() and self._router is None:
            return ids, False  # Its pass was in no block, and must be done again in the same way.
        router = None if is_recomputing() else self._router
        replays = passes is not None and passes.is_replaying

        def served(router: Router, listed: Tensor | None) -> Tensor:
            config = dataclasses.replace(fit.reader.config, hash_routing=False)
            logits, bias, scale = (None if each is None else each.detach() for each in inputs[:3])
            chosen: Tensor = router.route(
                config, logits, bias, expert_scale=scale, replay_ids=listed, layer=self.layer
            ).ids
            return chosen[:, :topk]

        if router and not replays:
            ids = served(router, inputs.hashed if ids is None else ids)
        elif ids is None:
            ids = fit.reader.route(inputs)[1][:, :topk]
        ids = passes.take(self, ids) if passes else ids
        if router and replays:
            served(router, ids)
        return ids, replays


def _with_their_noise(logits: Tensor, theirs: dict[str, Tensor], config: RouterConfig) -> Tensor:
    """Its own logits, if it returns them as they were before any scale or cap."""
    if config.logit_scale != 1 or config.logit_softcap or config.num_shared_logits:
        return logits
    return (
        theirs["probabilities"].log() if "probabilities" in theirs else theirs.get("logits", logits)
    )
