"""A MoE layer in moeroute's terms, which is all that this package knows of an engine."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import RouterConfig, local
from .._api.keywords import Constants

_MOST_HIDDEN = 32_768


class Engine(NamedTuple):
    name: str
    log: logging.Logger
    micro_batch: Callable[[], int]  # The number of the one that the calling thread runs.

    def is_capturing(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and torch.cuda.is_current_stream_capturing()

    def can_wait(self, tensor: Tensor) -> bool:
        """Whether the host may wait for its stream: not in a capture or a later micro-batch."""
        return not self.is_capturing(tensor) and self.micro_batch() == 0


class Gate(NamedTuple):
    """An engine's own tensors, which are read in place."""

    weight: Tensor
    bias: Tensor | None = None

    def why_unsupported(self, hidden_states: Tensor) -> str:
        weight = self.weight
        if weight.dtype not in (hidden_states.dtype, torch.float32):
            return (
                f"its gate's weight is {weight.dtype}, and its hidden states {hidden_states.dtype}"
            )
        if weight.shape[1:] != hidden_states.shape[1:]:
            return f"its gate's weight has been repacked, to the shape {list(weight.shape)}"
        if weight.shape[1] > _MOST_HIDDEN:
            return f"its hidden size, {weight.shape[1]}, is over {_MOST_HIDDEN}"
        if not weight.is_contiguous() or hidden_states.stride(-1) != 1:
            return "its gate's weight or its hidden states are not laid out in rows"
        return ""


class Sizes(NamedTuple):
    """What counting a layer's load needs."""

    experts: int  # Logical ones.
    topk: int
    ranks: int  # Of expert parallelism, or 0.
    most_tokens: int  # Of a step.
    has_shards: bool = False  # Each rank routes a part of them.


class OwnRows(NamedTuple):
    """The rows of a top-k that this rank is to count, and the first one's place in the step."""

    first_row: int
    rows: int
    first_token: int


@dataclasses.dataclass(eq=False)
class LayerSpec(abc.ABC):
    """An engine's adapter subclasses this.

    The config is first read at a step, when the weights have loaded. Tensors are read anew at each.
    """

    engine: Engine
    name: str
    number: int | None  # Among all the model's layers.
    micro_batches: int
    sizes: Sizes
    is_counted: bool = True  # A draft model's layers are not.

    @abc.abstractmethod
    def read_config(self) -> RouterConfig | str:
        """The router's rules, or why moeroute has none for it."""

    @abc.abstractmethod
    def gate(self) -> Gate | str:
        """The gate, or why it is no plain matrix product."""

    def bias(self) -> Tensor | None:
        return None

    def tables(self) -> Constants:
        return {}

    def own_rows(self, rows: int) -> OwnRows:
        """During a top-k of so many."""
        return OwnRows(0, rows, 0)

    def placement_of(self, layers: Sequence["LayerSpec"]) -> Callable[[], Tensor] | None:
        """If their ids are slots, what gives each slot's expert, as a new int64 [layers, slots]."""
        return None

    @functools.cached_property
    def config(self) -> RouterConfig:
        """Only if the router is supported."""
        config = self.read_config()
        if isinstance(config, str):
            raise ValueError(config)
        try:
            ranking = dataclasses.replace(config, hash_routing=False)
            local().route(ranking, np.empty((0, config.num_experts), np.float32))
        except ValueError as error:
            raise ValueError(f"its router is beyond moeroute's: {error}") from None
        return config

    @functools.cached_property
    def why_unsupported(self) -> str:
        """Why moeroute would not give this router's answers, if so."""
        try:
            self.config  # noqa: B018
        except ValueError as error:
            return str(error)
        return ""
