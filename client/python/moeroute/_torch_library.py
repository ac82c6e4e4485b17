"""Defines a custom operator whose kernel is one of moeroute's, and is called from C++."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _native

_LIBRARY = torch.library.Library("moeroute", "FRAGMENT")


def define(
    name: str,
    operation: str,
    arguments: str,
    results: Sequence[str],
    fake: Callable[..., Any],
    *,
    fields: Mapping[str, str] | None = None,
    derived: Sequence[tuple[str, int, int]] = (),
) -> Any:
    """`arguments` are as in a schema, and each is the field of its name unless in `fields`.

    `fake` takes those that it needs by name. `derived` is as in client/python/torch_ops.h.
    """
    _LIBRARY.define(
        f"{name}({arguments}) -> ({', '.join('Tensor' for _ in results)})",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    op = getattr(torch.ops.moeroute, name).default
    schema = op._schema.arguments
    types = [argument.split()[0] for argument in arguments.split(", ") if argument != "*"]
    _native.implement_torch_op(
        importlib.import_module("torch._C").__file__ or "",
        name,
        operation,
        [
            ((fields or {}).get(each.name, each.name), kind)
            for each, kind in zip(schema, types, strict=True)
        ],
        list(derived),
        [f"out.{result}" for result in results],
    )

    def by_name(*given: Any, **named: Any) -> Any:
        defaults = {each.name: each.default_value for each in schema}
        return fake(**{**defaults, **dict(zip(defaults, given, strict=False)), **named})

    torch.library.register_fake(op, by_name, lib=_LIBRARY)
    return op
