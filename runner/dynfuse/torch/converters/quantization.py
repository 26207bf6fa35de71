"""Products of 8-bit floats, and the operators that PyTorch's quantisers write for integers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import ScalingType

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import equal
from dynfuse.ops.rules import require
from dynfuse.torch.converters.assignments import slice_of
from dynfuse.torch.converters.context import Converters, NodeContext, Operand
from dynfuse.torch.converters.float8 import encoded
from dynfuse.torch.converters.indexing import from_the_start
from dynfuse.torch.tensors import FLOAT8_FORMATS
from dynfuse.tracing.values import Value

#: The terms of a sum, and the rows, that share a scale where a product is scaled by blocks.
_BLOCK = 128


def _blocks(length: Any) -> Any:
    return (length + _BLOCK - 1) // _BLOCK


def _scaled_rows(node: NodeContext, bits: Value, dtype: torch.dtype, scale: Value) -> Value:
    """`scale` is one number, or a matrix whose axes are those of `bits`."""
    require(dtype in FLOAT8_FORMATS and scale.dtype is DType.F32, "it needs 8-bit floats, with f32 scales")
    if all(size == 1 for size in scale.shape):
        return node.call("dequantize", bits, node.reshape(scale, ()), format=FLOAT8_FORMATS[dtype])
    require(scale.rank == 2, "a scale must be one number or a matrix")
    (rows, _), (count, groups) = bits.shape, scale.shape
    if not equal(count, rows):
        require(equal(count, _blocks(rows)), f"it needs a scale for each row, or for each {_BLOCK} rows")
        repeated = node.trace.broadcast(node.reshape(scale, (count, 1, groups)), (count, _BLOCK, groups))
        scale = slice_of(node, node.reshape(repeated, (count * _BLOCK, groups)), 0, 0, rows)  # type: ignore[arg-type]
    spread = {"axis": 0} if equal(groups, 1) else {"group": _BLOCK}
    return node.call("dequantize", bits, scale, format=FLOAT8_FORMATS[dtype], **spread)


def _scaled_product(
    node: NodeContext, a: Value, b: Value, scales: Sequence[Value], bias: Value | None
) -> Value:
    """Both `scales` have K along their last axis."""
    left = _scaled_rows(node, a, node.example(0).dtype, scales[0])
    right = _scaled_rows(node, node.transpose(b, [1, 0]), node.example(1).dtype, scales[1])
    y = node.call("linear", left, right, bias and node.reshape(node.cast(bias, DType.F32), [-1]))
    dtype = node.result.dtype
    # NVIDIA's instruction for this conversion always saturates, whereas PyTorch's CPU kernel casts.
    return encoded(node, y, dtype, saturates=node.result.is_cuda) if dtype in FLOAT8_FORMATS else y


def _scaled_mm(
    node: NodeContext,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    *_: object,
) -> Value:
    require(
        not (scale_result and node.result.dtype in FLOAT8_FORMATS),
        "scale_result is not supported, since PyTorch's kernels may ignore it",
    )
    return _scaled_product(node, a, b, (a_scale, node.transpose(b_scale, range(b_scale.rank)[::-1])), bias)


def _scaled_mm_by_recipes(
    node: NodeContext,
    a: Value,
    b: Value,
    a_scales: Sequence[Value],
    a_recipes: Sequence[int],
    a_swizzles: Sequence[int],
    b_scales: Sequence[Value],
    b_recipes: Sequence[int],
    b_swizzles: Sequence[int],
    bias: Value | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    *_: object,
) -> Value:
    """That of `torch.nn.functional.scaled_mm`."""
    require(len(a_scales) == len(b_scales) == 1, "an operand has two levels of scales")
    require(not any((*a_swizzles, *b_swizzles)), "its scales are swizzled")
    require([axis % 2 for axis in contraction_dim] in ([], [1, 0]), "it sums over other axes than matmul")

    def along_k(scale: Value, recipe: int) -> Value:
        match ScalingType(recipe):
            case ScalingType.TensorWise | ScalingType.RowWise:
                return node.reshape(scale, [-1, 1])
            case ScalingType.BlockWise128x128:  # K comes first, and is padded.
                return node.transpose(slice_of(node, scale, 0, 0, _blocks(a.shape[1])), [1, 0])
        require(ScalingType(recipe) == ScalingType.BlockWise1x128, f"its blocks must have {_BLOCK} terms")
        return scale

    scales = along_k(a_scales[0], a_recipes[0]), along_k(b_scales[0], b_recipes[0])
    return _scaled_product(node, a, b, scales, bias)


def _zero_points(node: NodeContext, zero: Operand | None, dtype: DType) -> Value | None:
    """As bytes, which a product of codes needs. PyTorch has i64, so one that doesn't fit is an error."""
    if isinstance(zero, Value):
        require(zero.dtype.is_integer, "its zero points must be integers")
        if dtype.itemsize > 1 or zero.dtype is dtype:
            return zero
        codes = node.call("arange", start=dtype.lowest, stop=dtype.highest + 1, dtype=dtype)
        places = node.call("sub", node.cast(zero, DType.I64), dtype.lowest)
        return node.call("gather", codes, from_the_start(node, places, codes, 0))
    if zero is None or equal(zero, 0):
        return None
    require(dtype.lowest <= zero <= dtype.highest, f"its zero point must be an {dtype}")
    return node.operand(zero, dtype)


def _quantize(
    node: NodeContext,
    x: Value,
    scale: Operand,
    zero: Operand,
    axis: int,
    low: Operand,
    high: Operand,
    *_: object,
) -> Value:
    """PyTorch multiplies by the scale's reciprocal, which beside a tie rounds otherwise than dividing."""
    require(node.dtype in (DType.I8, DType.U8), "its codes must have 8 bits")
    if isinstance(scale, Value):
        shape = [-1, *[1] * (x.rank - 1 - axis % x.rank)] if scale.rank and x.rank else []
        inverse = node.reshape(node.cast(node.call("reciprocal", scale), DType.F32), shape)
    else:
        inverse = node.operand(1 / scale, DType.F32)
    steps, points = node.call("mul", node.cast(x, DType.F32), inverse), _zero_points(node, zero, node.dtype)
    ones = node.full(points.shape if points else (), 1, DType.F32)
    codes = node.call("quantize", steps, ones, points, axis=axis, to=node.dtype.value)
    for operator, limit, own in (("maximum", low, node.dtype.lowest), ("minimum", high, node.dtype.highest)):
        codes = codes if limit == own else node.call(operator, codes, node.operand(limit, node.dtype))
    return codes


def _dequantize(
    node: NodeContext, q: Value, scale: Operand, zero: Operand | None, axis: int, *_: object, **__: object
) -> Value:
    scale = node.operand(scale, node.dtype.computed)
    return node.call("dequantize", q, scale, _zero_points(node, zero, q.dtype), axis=axis, to=node.dtype)


CONVERTERS: Converters = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_by_recipes,
    "quantized_decomposed.quantize_per_channel": _quantize,
    "quantized_decomposed.dequantize_per_channel": _dequantize,
    "quantized_decomposed.quantize_per_tensor": lambda node, x, scale, zero, *others: _quantize(
        node, x, scale, zero, -1, *others
    ),
    "quantized_decomposed.dequantize_per_tensor": lambda node, q, scale, zero, *_, **__: _dequantize(
        node, q, scale, zero, -1
    ),
}
