"""Defines a custom operator whose kernel is one of moeroute's, and is called from C++."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._api.fields import Field, fields_of
from . import gradients

LIBRARY = torch.library.Library("moeroute", "FRAGMENT")


def declare(name: str, arguments: str, results: int, fake: Callable[..., Any] | None) -> Any:
    """An operator without a kernel. `fake` takes the arguments that it needs by name."""
    LIBRARY.define(
        f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    op = getattr(torch.ops.moeroute, name).default
    if fake is None:
        return op

    def by_name(*given: Any, **named: Any) -> Any:
        defaults = {each.name: each.default_value for each in op._schema.arguments}
        return fake(**{**defaults, **dict(zip(defaults, given, strict=False)), **named})

    torch.library.register_fake(op, by_name, lib=LIBRARY)
    return op


def schema_of(operation: str, first: str, without: str = "", more: str = "") -> str:
    """An operator's fields as a schema's arguments: its tensors, and then the rest as keywords.

    `first` names those that come first, with "?" after any that is optional. The others all are.
    `more` are last tensors that are no fields.
    """
    named = {name.removesuffix("?"): not name.endswith("?") for name in first.split()}
    fields = {
        field.short_name: field
        for field in fields_of(operation, "input", "constant", "parameter")
        if field.short_name not in without.split()
    }

    def argument(name: str, field: Field) -> str:
        if named.get(name):
            return f"{field.type} {name}"
        if field.type in ("Tensor", "str"):
            return f"{field.type}? {name}=None"
        return f"{field.type} {name}={field.default}"

    arguments = [argument(name, fields[name]) for name in named | fields]
    tensors = [each for each in arguments if each.startswith("Tensor")]
    # No argument with a default may come before one without.
    last = max((i for i, each in enumerate(tensors) if "=" not in each), default=0)
    keywords = [each for each in arguments if each not in tensors]
    tensors[:last] = [each.removesuffix("=None") for each in tensors[:last]]
    return ", ".join([*tensors, *filter(None, [more]), *["*"] * bool(keywords), *keywords])


def define(
    name: str,
    operation: str,
    arguments: str,
    results: Sequence[str],
    fake: Callable[..., Any] | None,
    formula: gradients.Formula | None = None,
    *,
    renamed: Mapping[str, str] | None = None,
    derived: Sequence[tuple[str, str, int]] = (),
    as_vllm: bool = False,
) -> Any:
    """`arguments` are as in a schema, and each is the field of its name unless it is `renamed`.

    `formula` gives the weights, or the only result. The last two are as in torch_ops.h.
    """
    op = declare(name, arguments, len(results), fake)
    names = [each.name for each in op._schema.arguments]
    types = [argument.split()[0] for argument in arguments.split(", ") if argument != "*"]
    every = fields_of(operation, "input", "constant", "parameter", "output")
    fields = {field.short_name: field.name for field in reversed(every)} | dict(renamed or {})
    _native.implement_torch_op(
        importlib.import_module("torch._C").__file__ or "",
        name,
        operation,
        [(fields[each], kind) for each, kind in zip(names, types, strict=True)],
        [(field, names.index(tensor), dimension) for field, tensor, dimension in derived],
        [f"out.{result}" for result in results],
        as_vllm,
    )
    if formula:
        place = results.index("weights") if "weights" in results else 0
        gradients.register(op, formula, place, LIBRARY)
    else:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return op
