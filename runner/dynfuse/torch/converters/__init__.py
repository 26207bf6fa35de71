"""A converter for each ATen operator that is left after `decompositions`."""

from collections.abc import Callable
from typing import Any

from dynfuse.torch.converters import (
    assignments,
    elementwise,
    gradients,
    images,
    indexing,
    layers,
    quantization,
    reductions,
    shaping,
)

_FAMILIES = assignments, elementwise, gradients, images, indexing, layers, quantization, reductions, shaping
_CONVERTERS = {name: converter for family in _FAMILIES for name, converter in family.CONVERTERS.items()}


def find_converter(operator: object) -> Callable[..., Any] | None:
    """For an overload, such as `aten.add.Tensor`."""
    name = str(operator).removeprefix("aten.")
    return _CONVERTERS.get(operator) or _CONVERTERS.get(name) or _CONVERTERS.get(name.rpartition(".")[0])
