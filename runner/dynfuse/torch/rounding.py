"""Finds the values that must be exactly what eager mode would have stored.

An f16 or bf16 value that is fused away keeps f32's precision. That is a small error, until the value is
compared, ranked or rounded to a whole number: then the result jumps.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import CheckpointPolicy

from dynfuse.torch.tensors import is_view, operator_name

#: A key of a node's `meta`.
IS_ROUNDED = "dynfuse_is_rounded"


def _named(names: str) -> set[str]:
    return {name if "." in name else f"aten.{name}" for name in names.split()}


_JUMPS = _named("""
    eq ne lt le gt ge isinf floor ceil round trunc sign fmod remainder floor_divide
    argmax argmin any logical_and logical_not logical_or logical_xor
""")
_CASTS = _named("_to_copy prims.convert_element_type copy")
#: Each result is one of the elements that they read, and may be compared with them elsewhere.
_PEAKS = _named("amax amin max min max_pool2d_with_indices max_pool3d_with_indices")
_RANKS = _named("sort topk")
_MOVES = _named("""
    cat clone constant_pad_nd flip gather index index_put index_select repeat scatter select_scatter
    slice_scatter _unsafe_view _unsafe_index
""")
_EXACT = _CASTS | _named("abs clone neg")


def mark_rounded_values(graph: fx.Graph) -> None:
    """Those in f16 or bf16 that lead to a jump with no sum between, which would blur them anyway."""
    exact: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if _jumps(node) or (node in exact and _passes_values_on(node)):
            exact.update(node.all_input_nodes)
    for node in exact:
        node.meta[IS_ROUNDED] = _is_half(node) and node.op == "call_function" and not is_view(node)


def _jumps(node: fx.Node) -> bool:
    name = operator_name(node)
    if name in _PEAKS:
        has_positions = any(
            user.target is operator.getitem and user.args[1] and user.users for user in node.users
        )
        return has_positions or _is_returned(node)
    if name in _CASTS:
        return not node.meta["val"].is_floating_point()
    return name in _JUMPS | _RANKS or node.kwargs.get("rounding_mode") is not None


def _is_returned(node: fx.Node) -> bool:
    readers = (user for user in node.users if user.target is operator.getitem or is_view(user))
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, readers))


def _passes_values_on(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    selects = node.target is operator.getitem or operator_name(node) in _CASTS | _PEAKS | _MOVES
    return is_pointwise or selects or is_view(node)


def _is_half(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)


def partition_joint_graph(module: fx.GraphModule, inputs: Sequence[Any], **named: Any) -> Any:
    """A peak's gradient goes to the elements that equal it, so a checkpoint saves them along with it.

    Computed again by another kernel, they could all differ from it in the last bit.
    """
    for peak in module.graph.nodes:
        if operator_name(peak) in _PEAKS | _RANKS and "recompute" not in peak.meta:
            source = peak.all_input_nodes[0]
            while is_view(source) or operator_name(source) in _EXACT:
                source = source.all_input_nodes[-1]
            if "recompute" in source.meta:
                source.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(module, inputs, **named)
