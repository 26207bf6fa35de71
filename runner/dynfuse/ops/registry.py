"""Every operator by name, collected from the modules of their families."""

from collections.abc import Mapping
from types import MappingProxyType, ModuleType

from dynfuse.ops import (
    activations,
    arithmetic,
    attention,
    convolution,
    einsum,
    functions,
    gathers,
    logic,
    normalization,
    pooling,
    products,
    rearrangements,
    reductions,
    resize,
    rotary,
    scans,
    selection,
    sources,
    transposed_convolution,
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
    rearrangements,
    gathers,
    reductions,
    scans,
    selection,
    normalization,
    products,
    einsum,
    attention,
    rotary,
    convolution,
    transposed_convolution,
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
