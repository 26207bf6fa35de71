"""Every operator by name, collected from the modules of their families."""

from collections.abc import Mapping
from types import MappingProxyType, ModuleType

from dynfuse.ops import (
    activations,
    arithmetic,
    attention,
    convolution,
    functions,
    logic,
    normalization,
    pooling,
    products,
    reductions,
    resize,
    sources,
    views,
)
from dynfuse.ops.base import Operator

#: In the manual's order. A module's docstring heads its section there.
FAMILIES = (
    arithmetic,
    functions,
    logic,
    activations,
    sources,
    views,
    reductions,
    normalization,
    products,
    attention,
    convolution,
    pooling,
    resize,
)


def operators_in(family: ModuleType) -> list[type[Operator]]:
    """The operators that a module defines. A class with no name of its own is only a base for others."""
    return [
        member
        for member in vars(family).values()
        if isinstance(member, type)
        and issubclass(member, Operator)
        and member.__module__ == family.__name__
        and "name" in vars(member)
    ]


OPERATORS: Mapping[str, type[Operator]] = MappingProxyType(
    {operator.name: operator for family in FAMILIES for operator in operators_in(family)}
)
