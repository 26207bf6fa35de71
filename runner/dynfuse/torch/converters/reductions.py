"""Reductions, running totals and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dynfuse.ir.dtypes import DType
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.tracing.values import Value

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """An empty list means them all."""
    listed = [dims] if isinstance(dims, int) else dims
    return [axis % x.rank for axis in listed] if listed and x.rank else list(range(x.rank))


def _reduce(
    operator: str, node: NodeContext, x: Value, dims: Dims = None, keepdim: bool = False, **_: object
) -> Value:
    return _reduced(operator, node, node.cast(x, node.dtype), dims, keepdim)


def _reduced(operator: str, node: NodeContext, x: Value, dims: Dims, keepdim: bool) -> Value:
    return node.call(operator, x, axis=_axes(x, dims), keepdims=keepdim) if x.rank else x


def _any(node: NodeContext, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """Here an empty list means none."""
    flags = node.cast(x, DType.BOOL)
    if dims is not None and not isinstance(dims, int) and not dims:
        return flags
    return _reduced("any", node, flags, dims, keepdim)


def _position(
    operator: str, node: NodeContext, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    if not x.rank:
        return node.trace.numbers(0)
    return node.call(operator, x, axis=dim, keepdims=keepdim)


def _extreme(operator: str, node: NodeContext, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_reduced(operator, node, x, dim, keepdim), _position(f"arg{operator}", node, x, dim, keepdim)]


def moments(node: NodeContext, x: Value, dims: Dims, correction: float = 0) -> tuple[Value, Value]:
    """The variance and the mean, with the reduced axes kept.

    The operator `var` centres f32 twice, which takes a long row one more pass.
    """
    x = node.widened(x)
    count = math.prod(x.shape[axis] for axis in _axes(x, dims))
    mean = _reduced("mean", node, x, dims, True)
    centred = node.call("sub", x, mean)
    total = _reduced("sum", node, node.call("mul", centred, centred), dims, True)
    return node.call("div", total, max(count - correction, 0)), mean


def _variance_and_mean(
    node: NodeContext, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    results = moments(node, x, dims, 1 if correction is None else correction)
    shape = [size for axis, size in enumerate(x.shape) if axis not in _axes(x, dims)]
    return [each if keepdim else node.reshape(each, shape) for each in results]


def _along(operator: str, node: NodeContext, x: Value, dim: int, **attributes: Any) -> list[Value]:
    results = node.trace.results(operator, node.with_an_axis(x), axis=dim, **attributes)
    return [each if x.rank else node.reshape(each, ()) for each in results]


def _running(operator: str, node: NodeContext, x: Value, dim: int, **_: object) -> Value:
    return _along(operator, node, _as_numbers(node, node.cast(x, node.dtype)), dim)[0]


def _as_numbers(node: NodeContext, x: Value) -> Value:
    return node.cast(x, DType.I64) if x.dtype is DType.BOOL else x


def _sort(
    node: NodeContext, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return _along("sort", node, _as_numbers(node, x), dim, descending=descending)


def _top_k(
    node: NodeContext, x: Value, k: int, dim: int = -1, largest: bool = True, _: bool = True
) -> list[Value]:
    return _along("top_k", node, _as_numbers(node, x), dim, k=k if x.rank else 1, largest=largest)


def _softmax(log: bool, node: NodeContext, x: Value, dim: int, half_to_float: bool) -> Value:
    return _along("softmax", node, node.cast(x, node.dtype), dim, log=log)[0]


_SAME_NAME = ("sum", "mean", "prod", "logsumexp")

CONVERTERS: Converters = {
    **{name: partial(_reduce, name) for name in _SAME_NAME},
    **{form: partial(_reduce, name) for name in ("max", "min") for form in (f"a{name}", f"{name}.default")},
    **{f"{name}.dim": partial(_extreme, name) for name in ("max", "min")},
    **{name: partial(_position, name) for name in ("argmax", "argmin")},
    **{name: partial(_running, name) for name in ("cumsum", "cumprod")},
    "any": _any,
    "var.correction": lambda *arguments, **named: _variance_and_mean(*arguments, **named)[0],
    "var_mean.correction": _variance_and_mean,
    "sort": _sort,
    "topk": _top_k,
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
}
