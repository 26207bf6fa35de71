"""How the long tail of ATen's operators is written in those that have converters."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

from dynfuse.ops.rules import replaced
from dynfuse.torch.converters import find_converter
from dynfuse.torch.decompositions import composites, foreach, fused_layers

#: PyTorch has decompositions for these, but leaves them out of its core set.
_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm as_strided_copy
    batch_norm_backward dist ldexp linalg_vector_norm narrow_copy new_empty_strided permute_copy
    tril_indices triu_indices unbind_copy view_copy
"""
_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_functional.default
_NORMS = "native_layer_norm native_group_norm _native_batch_norm_legit_no_training"
#: These draw from PyTorch's generator. Whole, they give the numbers that eager mode does.
_RANDOM = ("aten.bernoulli",)
_OUT_OF_RANGE = 1 << 62

Table = dict[Any, Callable[..., Any]]


@cache
def decompositions() -> Table:
    table: Table = {**core_aten_decompositions(), **_named(_BEYOND_CORE), **composites.COMPOSITES}
    table |= fused_layers.FUSED_LAYERS | foreach.FOREACH
    table |= {
        each: partial(_along_an_axis, table[each]) for each in _named("index_add index_copy") if each in table
    }
    table |= {each: partial(_filled, table[each]) for each in _named("index_fill") if each in table}
    table |= {each: partial(_unpooled, table[each]) for each in _named("max_unpool2d max_unpool3d")}
    kept_whole = [each for each in table if find_converter(each) or str(each).startswith(_RANDOM)]
    norms = {norm: partial(_if_eps_is_negative, each) for norm, each in _named(_NORMS).items()}
    norms[_BATCH_NORM] = partial(_batch_norm, table[_BATCH_NORM])
    return {operator: table[operator] for operator in table.keys() - kept_whole} | norms


def _named(names: str) -> Table:
    return get_decompositions([getattr(torch.ops.aten, name) for name in names.split()])


def _if_eps_is_negative(decomposition: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """PyTorch allows that, and dynfuse's norms don't."""
    return decomposition(*arguments, **named) if arguments[-1] < 0 else NotImplemented


def _batch_norm(
    decomposition: Callable[..., Any], x: Tensor, scale: Tensor | None, bias: Tensor | None, *rest: Any
) -> Any:
    """The statistics stay one operator. The rest is arithmetic, which the backward graph may do again."""
    *_, is_training, _, eps = rest
    if not is_training or eps < 0:
        return decomposition(x, scale, bias, *rest)
    if (weight := bias if scale is None else scale) is None:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # On a CPU, PyTorch would trace the statistics in x's dtype, though eager mode gives them the weights'.
    _, mean, inverse, *running = _BATCH_NORM(wide if x.is_cpu else x, None, None, *rest)
    shape = [-1, *[1] * (x.dim() - 2)]
    y = (wide - mean.view(shape)) * (inverse if scale is None else inverse * scale).view(shape)
    statistics = (each.to(weight.dtype) if x.is_cpu else each for each in (mean, inverse))
    return (y if bias is None else y + bias.view(shape)).to(x.dtype), *statistics, *running


def _along_an_axis(
    decomposition: Callable[..., Any], x: Tensor, dim: int, indices: Tensor, values: Tensor, **named: Any
) -> Any:
    """PyTorch's decompositions would broadcast the values, and count a negative index from the end."""
    if x.dim() and replaced(x.shape, axis := dim % x.dim()) != replaced(values.shape, axis):
        raise RuntimeError(f"values shaped {list(values.shape)} don't fit {list(x.shape)} along axis {dim}")
    return decomposition(x, dim, torch.where(indices < 0, _OUT_OF_RANGE, indices.long()), values, **named)


def _filled(
    decomposition: Callable[..., Any], x: Tensor, dim: int, indices: Tensor, *rest: Any, **named: Any
) -> Any:
    """It does count from the end, but is decomposed into `index_copy`."""
    size = x.shape[dim] if x.dim() else 1
    return decomposition(x, dim, torch.where(indices < 0, indices + size, indices), *rest, **named)


def _unpooled(decomposition: Callable[..., Any], x: Tensor, indices: Tensor, sizes: Any, *rest: Any) -> Any:
    """PyTorch's decomposition would let an index reach into another channel."""
    is_inside = (indices >= 0) & (indices < math.prod(sizes))
    return decomposition(x, torch.where(is_inside, indices, _OUT_OF_RANGE), sizes, *rest)
