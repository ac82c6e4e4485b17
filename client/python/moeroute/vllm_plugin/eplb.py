"""moeroute's planner, or a file, as the policy of vLLM's expert-parallel load balancer (EPLB).

vLLM does not tell a policy which layers it asks about, so for a file EplbState.add_model is
wrapped.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._engine import placements, settings
from .._files import models
from .config import LOG


class Policy:
    @classmethod
    def rebalance_experts(
        cls,
        weight: Tensor,
        num_replicas: int,
        num_groups: int,
        num_nodes: int,
        num_ranks: int,
        old_global_expert_indices: Tensor | None = None,
    ) -> Tensor:
        sizes = num_replicas, num_groups, num_nodes, num_ranks
        return placements.plan(weight, *sizes, old_global_expert_indices, LOG)


class StatsPolicy:
    """The form that later releases have."""

    @classmethod
    def rebalance_experts(
        cls, stats: Any, old_global_expert_indices: Tensor | None = None
    ) -> Tensor:
        sizes = stats.num_replicas, stats.num_groups, stats.num_nodes, stats.num_gpus
        return Policy.rebalance_experts(
            stats.global_expert_load_window, *sizes, old_global_expert_indices
        )


def _form(policy: Any) -> str:
    return ", ".join(inspect.signature(policy().rebalance_experts).parameters)


class SavedPolicy(NamedTuple):
    """vLLM may copy it to another process, and asks it about a draft model too."""

    slots: Tensor
    planner: Any

    def rebalance_experts(self, first: Any, *more: Any, **named: Any) -> Any:
        load = getattr(first, "global_expert_load_window", first)
        slots = first.num_replicas if load is not first else more[0]
        if (*load.shape, slots) == (len(self.slots), self.slots.max() + 1, self.slots.shape[1]):
            return self.slots.clone()
        return self.planner.rebalance_experts(first, *more, **named)


def _saved_for(state: Any, model: Any, model_config: Any) -> Tensor:
    from vllm.distributed import get_ep_group, get_pp_group

    from .spec import number_in

    if not getattr(state.parallel_config.eplb_config, "rebalance", True):
        raise ValueError(
            "MOEROUTE_EPLB_PLACEMENT must go with an EPLB that rebalances, got rebalance=False"
        )
    layers = [number_in(each.layer_name) or 0 for each in model.moe_layers]
    experts = model.num_logical_experts

    def whole() -> models.Model:
        text = model_config.hf_text_config
        if get_pp_group().world_size > 1:
            return models.of_config(text)
        predicting = getattr(text, "num_nextn_predict_layers", None) or 0
        return models.Model(experts, 0, text.num_hidden_layers, predicting, layers)

    return placements.saved_for(
        layers, experts, model.num_physical_experts, get_ep_group().world_size, whole
    )


def _with_saved(stock: Callable[..., None], planner: Any) -> Callable[..., None]:
    @functools.wraps(stock)
    def add_model(state: Any, model: Any, model_config: Any, *more: Any, **named: Any) -> None:
        earlier = state.policy
        stock(state, model, model_config, *more, **named)
        if settings.eplb_placement() and getattr(model_config, "runner_type", "") != "draft":
            state.policy = SavedPolicy(_saved_for(state, model, model_config), planner)
        elif isinstance(earlier, SavedPolicy):
            state.policy = earlier

    vars(add_model)["takes_a_file"] = True
    return add_model


def register() -> None:
    """vLLM's settings take no policy of another name."""
    if settings.eplb_placement():
        placements.read_saved()  # So that a bad file is refused before the weights load.
    ours = {_form(each): each for each in (Policy, StatsPolicy)}
    try:
        from vllm.distributed.eplb.eplb_state import EplbState
        from vllm.distributed.eplb.policy import EPLB_POLICIES

        if (theirs := _form(EPLB_POLICIES["default"])) not in ours:
            raise TypeError(f"rebalance_experts must take ({') or ('.join(ours)}), got ({theirs})")
        if (names := list(inspect.signature(EplbState.add_model).parameters))[1:3] != [
            "model",
            "model_config",
        ]:
            raise TypeError(
                f"add_model must take (self, model, model_config), got ({', '.join(names)})"
            )
    except (ImportError, KeyError, AttributeError, TypeError) as error:
        LOG.warning("moeroute places no experts, as it does not fit this vLLM: %s", error)
        return
    EPLB_POLICIES["default"] = ours[theirs]
    if not hasattr(EplbState.add_model, "takes_a_file"):
        EplbState.add_model = _with_saved(EplbState.add_model, ours[theirs])
    LOG.info("moeroute places the experts, if vLLM has --enable-eplb")
