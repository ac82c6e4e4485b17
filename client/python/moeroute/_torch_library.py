"""Defines a custom operator whose kernel is one of moeroute's, and is called from C++."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _gradients, _native

LIBRARY = torch.library.Library("moeroute", "FRAGMENT")


def declare(name: str, arguments: str, results: int, fake: Callable[..., Any]) -> Any:
    """An operator without a kernel. `fake` takes the arguments that it needs by name."""
    LIBRARY.define(
        f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    op = getattr(torch.ops.moeroute, name).default

    def by_name(*given: Any, **named: Any) -> Any:
        defaults = {each.name: each.default_value for each in op._schema.arguments}
        return fake(**{**defaults, **dict(zip(defaults, given, strict=False)), **named})

    torch.library.register_fake(op, by_name, lib=LIBRARY)
    return op


def define(
    name: str,
    operation: str,
    arguments: str,
    results: Sequence[str],
    fake: Callable[..., Any],
    formula: _gradients.Formula | None = None,
    *,
    fields: Mapping[str, str] | None = None,
    derived: Sequence[tuple[str, int, int]] = (),
    as_vllm: bool = False,
) -> Any:
    """`arguments` are as in a schema, and each is the field of its name unless in `fields`.

    `formula` gives the weights, or the only result. The last two are as in torch_ops.h.
    """
    op = declare(name, arguments, len(results), fake)
    types = [argument.split()[0] for argument in arguments.split(", ") if argument != "*"]
    _native.implement_torch_op(
        importlib.import_module("torch._C").__file__ or "",
        name,
        operation,
        [
            ((fields or {}).get(each.name, each.name), kind)
            for each, kind in zip(op._schema.arguments, types, strict=True)
        ],
        list(derived),
        [f"out.{result}" for result in results],
        as_vllm,
    )
    if formula:
        place = results.index("weights") if "weights" in results else 0
        _gradients.register(op, formula, place, LIBRARY)
    else:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return op
