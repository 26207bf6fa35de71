"""Decompositions of the operators on lists of tensors, in which PyTorch's optimisers are written."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf exp expm1 floor frac lerp log log10 log1p
    log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
_FOR_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.add(x, a * b, alpha=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}
#: Their factors are the elements of a tensor on the host.
_KEPT_WHOLE = aten._foreach_addcdiv.Tensor, aten._foreach_addcmul.Tensor


def _for_each(function: Callable[..., Any], *arguments: Any, **named: Any) -> list[Tensor]:
    """An argument that is no list is the same for all."""
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*row, **named) for row in zip(*columns, strict=True)]


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, f"_foreach_{name}")
    overloads = (getattr(packet, each) for each in packet.overloads())
    return [each for each in overloads if not each._schema.is_mutable and each not in _KEPT_WHOLE]


FOREACH: dict[Any, Callable[..., Any]] = {
    overload: partial(_for_each, function)
    for name, function in _FOR_ONE_TENSOR.items()
    for overload in _overloads(name)
}
