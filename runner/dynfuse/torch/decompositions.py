"""How the long tail of ATen's operators is written in those that have converters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from dynfuse.torch import composites, fused_layers
from dynfuse.torch.converters import find_converter

#: PyTorch has decompositions for these, but leaves them out of its core set.
_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm as_strided_copy
    dist ldexp linalg_vector_norm narrow_copy new_empty_strided permute_copy
    tril_indices triu_indices unbind_copy view_copy
"""
_NORMS = "native_layer_norm native_group_norm _native_batch_norm_legit_no_training"
#: These draw from PyTorch's generator. Whole, they give the numbers that eager mode does.
_RANDOM = ("aten.bernoulli",)

Table = dict[Any, Callable[..., Any]]


@functools.cache
def decompositions() -> Table:
    table: Table = {**core_aten_decompositions(), **_named(_BEYOND_CORE), **composites.COMPOSITES}
    table |= fused_layers.FUSED_LAYERS
    kept_whole = [each for each in table if find_converter(each) or str(each).startswith(_RANDOM)]
    norms = {norm: functools.partial(_if_eps_is_negative, each) for norm, each in _named(_NORMS).items()}
    return {operator: table[operator] for operator in table.keys() - kept_whole} | norms


def _named(names: str) -> Table:
    return get_decompositions([getattr(torch.ops.aten, name) for name in names.split()])


def _if_eps_is_negative(decomposition: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """PyTorch allows that, and dynfuse's norms don't."""
    return decomposition(*arguments, **named) if arguments[-1] < 0 else NotImplemented
