"""Lets PyTorch draw random numbers ahead of a segment, with its own kernels and in their order.

Most draws read only the layout of their tensor. Given an empty one like it, they need no result of the
segment, and so don't cut it in two.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from dynfuse.torch.passes.edits import inserted
from dynfuse.torch.tensors import aten_names, operator_name

aten = torch.ops.aten

_MASKS = aten.native_dropout.default, aten.bernoulli.p
_SHAPED_LIKE_A_TENSOR = aten_names(
    "cauchy exponential geometric log_normal normal_functional rand_like randint_like randn_like uniform"
)
#: A key of a node's `meta`.
_IS_STAND_IN = "dynfuse_is_stand_in"


def free_draws(graph: fx.Graph) -> None:
    """From the values of the tensors that they are shaped like."""
    integers = (x for x in graph.find_nodes(op="placeholder") if isinstance(x.meta.get("val"), torch.SymInt))
    sizes = {node.meta["val"].node.expr: node for node in integers}
    for node in list(graph.nodes):
        if node.target is aten.native_dropout.default:
            _apply_mask(node, *node.args)
        if node.target in _MASKS or operator_name(node) in _SHAPED_LIKE_A_TENSOR:
            _give_stand_in(node, sizes)


def is_draw(node: fx.Node) -> bool:
    """Or a part of one."""
    if node.target is operator.getitem:
        return is_draw(node.all_input_nodes[0])
    return _IS_STAND_IN in node.meta or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_no_fallback(node: fx.Node) -> bool:
    """Dropout's masks are PyTorch's by design, and dynfuse applies them."""
    return _IS_STAND_IN in node.meta or node.target in _MASKS


def _apply_mask(dropout: fx.Node, x: fx.Node, rate: float, is_training: bool | None) -> None:
    scale = 1 if is_training is False else 0 if rate == 1 else 1 / (1 - rate)
    for result in [user for user in dropout.users if user.args[1] == 0]:
        mask = inserted(result, operator.getitem, dropout, 1)
        scaled = inserted(result, aten.mul.Tensor, inserted(result, aten.mul.Tensor, x, mask), scale)
        scaled.meta["val"] = result.meta["val"]
        result.replace_all_uses_with(scaled)
        result.graph.erase_node(result)


def _give_stand_in(draw: fx.Node, sizes: Mapping[Any, fx.Node]) -> None:
    """On a GPU, even a tensor's alignment decides which element gets which number."""
    example = draw.all_input_nodes[0].meta["val"]
    if example.layout is not torch.strided:
        return
    symbols, rank, dtype, device = list(free_symbols(example)), example.dim(), example.dtype, example.device
    if not sizes.keys() >= set(symbols):  # One comes from data.
        return
    numbers = (example.storage_offset(), *example.shape, *example.stride())
    terms = [each if isinstance(each, int) else each.node.expr for each in numbers]

    def stand_in(*values: int) -> torch.Tensor:
        known: Any = dict(zip(symbols, values, strict=True))
        offset, *rest = (
            term if isinstance(term, int) else sympy_interp(PythonReferenceAnalysis, known, term)
            for term in terms
        )
        shape, strides = rest[:rank], rest[rank:]
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return torch.empty(offset + last + 1, dtype=dtype, device=device).as_strided(shape, strides, offset)

    with draw.graph.inserting_before(draw):
        node = draw.graph.call_function(stand_in, tuple(sizes[each] for each in symbols))
    node.meta |= {"val": example, _IS_STAND_IN: True}
    draw.update_arg(0, node)
