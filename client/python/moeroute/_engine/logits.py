"""Logits that are computed only if something other than the top-k needs them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import ops
from .spec import Gate

_NOTHING = torch.empty(0, device="cpu")


class LazyLogits(Tensor):
    """Stands for a gate's output, so that one call can go from hidden states to routes.

    Any other use of its values, such as an exchange between ranks, computes it.
    """

    hidden_states: Tensor
    gate: Gate

    @staticmethod
    def of(hidden_states: Tensor, gate: Gate) -> "LazyLogits":
        logits = _NOTHING.as_subclass(LazyLogits)
        logits.hidden_states, logits.gate = hidden_states, gate
        return logits

    @functools.cached_property
    def computed(self) -> Tensor:
        logits: Tensor = ops.gate(self.hidden_states, *self.gate)
        return logits

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size((len(self.hidden_states), len(self.gate.weight)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def pending(self) -> bool:
        return "computed" not in vars(self)
