"""Finds the values that must be exactly what eager mode would have stored.

An f16 or bf16 value that is fused away keeps f32's precision. That is a small error, until the value is
compared, ranked, or rounded to a whole number or to 8 bits: then the result jumps.
"""

import operator

import torch
from torch import fx

from dynfuse.torch.tensors import FLOAT8_FORMATS, aten_names, is_view, operator_name

#: A key of a node's `meta`.
IS_ROUNDED = "dynfuse_is_rounded"

_JUMPS = aten_names("""
    eq ne lt le gt ge isinf floor ceil round trunc sign fmod remainder floor_divide
    argmax argmin any logical_and logical_not logical_or logical_xor
    quantized_decomposed.quantize_per_tensor quantized_decomposed.quantize_per_channel
""")
_CASTS = aten_names("_to_copy prims.convert_element_type copy")
#: Each result is one of the elements that they read, and may be compared with them elsewhere.
_PEAKS = aten_names("amax amin max min max_pool2d_with_indices max_pool3d_with_indices") | {
    "max_pool_with_taps"
}
_RANKS = aten_names("sort topk")
_MOVES = aten_names("""
    cat clone constant_pad_nd flip gather index index_put index_select repeat scatter select_scatter
    slice_scatter _unsafe_view _unsafe_index
""")
_EXACT = _CASTS | aten_names("abs clone gather neg")


def mark_rounded_values(graph: fx.Graph) -> None:
    """Those in f16 or bf16 that lead to a jump with no sum between, which would blur them anyway."""
    exact: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if _jumps(node) or (node in exact and _passes_values_on(node)):
            exact.update(node.all_input_nodes)
    for node in exact:
        computes = node.op == "call_function" and not is_view(node) and operator_name(node) != "aten.clone"
        node.meta[IS_ROUNDED] = computes and _is_half(node)


def _jumps(node: fx.Node) -> bool:
    name = operator_name(node)
    if name in _PEAKS:
        has_positions = any(
            user.target is operator.getitem and user.args[1] and user.users for user in node.users
        )
        return has_positions or _is_returned(node)
    if name in _CASTS:
        return not node.meta["val"].is_floating_point() or node.meta["val"].dtype in FLOAT8_FORMATS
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


def compared_values(node: fx.Node) -> list[fx.Node]:
    """If it asks whether two tensors of floats are equal, the nodes that compute their elements."""
    if node.target not in (torch.ops.aten.eq.Tensor, torch.ops.aten.ne.Tensor):
        return []
    return [_source(each) for each in node.all_input_nodes if each.meta["val"].is_floating_point()]


def _source(node: fx.Node) -> fx.Node:
    while is_view(node) or node.target is operator.getitem or operator_name(node) in _EXACT:
        node = node.all_input_nodes[-1 if operator_name(node) == "aten.copy" else 0]
    return node
