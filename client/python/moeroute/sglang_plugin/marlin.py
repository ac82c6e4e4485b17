"""What is particular to Marlin's experts. The stand-ins are called as those of experts.py are.

For gpt-oss, SGLang pads each token to a width that Marlin takes, and cuts the output back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers import zero_copy_context
from sglang.srt.layers.quantization import marlin_utils
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._engine.layer import Layer
from .._engine.logits import LazyLogits
from .spec import SglangSpec, SglangStep

_LOCKS = {"max_blocks_per_sm": 4}
_side_stream = functools.cache(torch.cuda.Stream)


@contextlib.contextmanager
def padding_meanwhile(spec: SglangSpec, step: SglangStep, states: Tensor) -> Iterator[None]:
    """In a graph, pads the tokens and zeroes Marlin's locks beside the block's kernels."""
    if not (spec.marlin_padding() and spec.engine.is_capturing(states)):
        yield
        return
    side, own = _side_stream(states.device), torch.cuda.current_stream()
    side.wait_stream(own)
    with torch.cuda.stream(side):
        step.padded = states, torch.nn.functional.pad(states, (0, spec.marlin_padding()))
        step.locks = marlin_utils.marlin_make_workspace(states.device, **_LOCKS)
    yield
    own.wait_stream(side)


def workspace(
    layer: Layer, step: SglangStep, stock: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    locks, step.locks = step.locks, None
    return stock() if locks is None or named != _LOCKS else locks


def experts(layer: Layer, step: SglangStep, stock: Any, *given: Any, **named: Any) -> Any:
    """They only count the logits' rows, so those are not computed."""
    given, named = tree_map_only(LazyLogits, lambda each: each.hidden_states[:, :0], (given, named))
    return stock.func(*given, **named)


def product(
    layer: Layer, step: SglangStep, stock: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """Only SGLang's alignment has a second count, which is of the blocks with no expert."""
    counts = named["num_tokens_post_padded"] if len(given) <= 12 else given[12]
    return stock() if len(counts) > 1 else stock(has_inactive_prefix_count=False)


def without_padding(layer: Layer, step: SglangStep, rows: Tensor, output: Tensor) -> Tensor:
    """Narrows the sum's output in place, so that SGLang has nothing to cut. Gives the rows."""
    assert isinstance(layer.spec, SglangSpec)
    if (
        step.experts_input is None
        or not layer.spec.marlin_padding()
        or layer.settings.mode != "local"
        or not layer.may_take("combine")
        or zero_copy_context.get_moe_output(output) is not None
    ):
        return rows
    output.resize_(step.experts_input.shape)
    return rows[..., : output.shape[1]]
