"""Every operator by name, collected from the modules of their families."""

from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType, ModuleType

from dynfuse.ops.base import Operator

#: In the manual's order. A module's docstring heads its section there.
_MODULES = """
    arithmetic functions logic activations sources extents random_numbers views rearrangements
    gathers scatters updates reductions scans selection softmax normalization products quantization einsum
    attention attention_backward rotary convolution transposed_convolution pooling resize losses gradients
"""
FAMILIES = tuple(import_module(f"dynfuse.ops.{name}") for name in _MODULES.split())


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
