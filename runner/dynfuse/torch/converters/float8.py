"""Tensors of 8-bit floats. A u8 holds their bits, so they can only be moved, cast and multiplied."""

from functools import cache

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from dynfuse.ir.dtypes import DType
from dynfuse.ops.rules import require
from dynfuse.torch.converters.context import NodeContext
from dynfuse.torch.tensors import FLOAT8_FORMATS, aten_names, is_view, operator_name
from dynfuse.tracing.values import Value

#: Their converters know the formats, or read no element.
_AWARE = aten_names("""
    _to_copy prims.convert_element_type copy copy_ _scaled_mm _scaled_mm_v2
    empty empty_strided empty_permuted full full_like scalar_tensor sym_size sym_numel
""")
_MOVES = aten_names("""
    _unsafe_view cat clone constant_pad_nd flip lift_fresh_copy repeat select_scatter slice_scatter
""")
_SELECTIONS = aten_names("embedding gather index index_put index_select where")
#: The least magnitude that rounds to beyond the greatest number. In e4m3, the tie at 464 goes down.
_OVERFLOWS_FROM = {torch.float8_e4m3fn: 464 + 2.0**-15, torch.float8_e5m2: 61440.0}


def refuse_arithmetic(node: fx.Node) -> None:
    """A converter would compute with the bits."""
    examples = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    dtypes, name = {x.dtype for x in examples if isinstance(x, torch.Tensor)}, operator_name(node)
    if dtypes.isdisjoint(FLOAT8_FORMATS) or is_view(node) or name in _AWARE:
        return
    selects = name in _SELECTIONS and not (name == "aten.index_put" and any(node.args[3:]))
    moved = dtypes - {torch.bool, torch.int32, torch.int64} if selects else dtypes
    require(
        (selects or name in _MOVES) and len(moved) == 1,
        "8-bit floats can only be moved, cast, and multiplied by _scaled_mm",
    )


def decoded(node: NodeContext, bits: Value, dtype: torch.dtype) -> Value:
    return node.call("dequantize", bits, 1, format=FLOAT8_FORMATS[dtype], to=DType.F32)


def encoded(node: NodeContext, x: Value, dtype: torch.dtype, saturates: bool = False) -> Value:
    """As PyTorch's cast gives them. After the greatest number's come those of NaN or of infinity."""
    x = node.cast(x, DType.F32)
    bits = node.call("quantize", x, 1, to=FLOAT8_FORMATS[dtype])
    if saturates or _cast_saturates(dtype):
        return bits
    overflows = node.call("ge", node.call("abs", x), _OVERFLOWS_FROM[dtype])
    return node.call("add", bits, node.cast(overflows, DType.U8))


@cache
def _cast_saturates(dtype: torch.dtype) -> bool:
    """For e4m3, that depends on PyTorch's release."""
    return bool(torch.tensor(torch.inf, device="cpu").to(dtype).float().isfinite())
