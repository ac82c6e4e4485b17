"""Each operator's fields, as its C++ struct lists them."""

import functools
from typing import Any, NamedTuple

from .. import _native


class Field(NamedTuple):
    name: str  # As in the request message: "topk", "config.topk", "out.ids".
    role: str  # input, constant, parameter or output.
    type: str  # As in a torch schema.
    default: Any

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


@functools.cache
def fields_of(operation: str, *roles: str) -> tuple[Field, ...]:
    return tuple(each for each in map(Field._make, _native.fields(operation)) if each.role in roles)
