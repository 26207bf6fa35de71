"""Weights that come in blocks, with several codes to a byte."""

import math

import numpy as np
from onnx import TensorProto

from dynfuse.ir.dtypes import Array
from dynfuse.ir.sizes import Size
from dynfuse.onnx_import.converters.context import NodeContext
from dynfuse.onnx_import.converters.quantization import dequantized
from dynfuse.onnx_import.microsoft.declarations import Required, declare
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value


def _codes(node: NodeContext, packed: Value, rows: tuple[Size, ...], length: Size) -> Value:
    """The first `length` codes of each row of bytes, whose lowest bits come first."""
    bits = node["bits"]
    require(bits in (2, 4, 8), f"codes of {bits} bits are not supported")
    require(packed.is_numeric and packed.dtype.numpy == np.uint8, "its codes must be constant bytes")
    *shape, length = node.fixed([*rows, length], "its sizes")
    needed = math.prod(shape) * -(-length * bits // 8)
    require(math.prod(packed.shape) >= needed > 0, f"'{packed.name}' must have {needed} bytes")

    def unpacked(content: Array) -> Array:
        codes = content.reshape(*shape, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        return np.asarray(codes.reshape(*shape, -1)[..., :length])

    codes = node.trace.derived(packed, ("codes", bits, *shape, length), unpacked)
    return node.trace.typed(codes, TensorProto.UINT4 if bits < 8 else TensorProto.UINT8)


def _zero_points(node: NodeContext, given: Value | None, scales: Value) -> Value:
    if given is None:
        return node.trace.derived(scales, ("middle", node["bits"]), lambda _: np.uint8(1 << node["bits"] - 1))
    if given.dtype.is_float:
        return _shaped(node, given, scales.shape)
    return _codes(node, given, scales.shape[:-1], scales.shape[-1])


def _shaped(node: NodeContext, x: Value, shape: tuple[Size, ...]) -> Value:
    return node.trace.derived(x, shape, lambda content: content.reshape(node.fixed(shape, "its sizes")))


def _matmul(
    node: NodeContext,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """`accuracy_level` only permits a coarser `a`."""
    n, k, block = node["N"], node["K"], node["block_size"]
    require(min(n, k, block) > 0, "N, K and block_size must be positive")
    require(not node["weight_prepacked"], "weights that were packed for one device are not supported")
    in_order = groups is None or np.array_equal(node.numbers(groups, "its g_idx")[:k], np.arange(k) // block)
    require(in_order, "a g_idx that reorders the weights is not supported")
    codes, scales = _codes(node, b, (n,), k), _shaped(node, scales, (n, -(-k // block)))
    return node.call(
        "linear", a, dequantized(node, codes, scales, _zero_points(node, zeros, scales), 1, block), bias
    )


def _gather(
    node: NodeContext, table: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    axis = node.axis(table.rank, node["quantize_axis"])
    if table not in node.trace.narrow:
        require(axis == table.rank - 1, "bytes must be quantised along their last axis")
        table = _codes(node, table, table.shape[:-1], table.shape[-1] * 8 // node["bits"])
        zeros = _zero_points(node, zeros, scales)
    weights = dequantized(node, table, scales, zeros, axis, node["block_size"])
    return node.call("gather", weights, indices, axis=node["gather_axis"])


OPERATORS = [
    declare("GatherBlockQuantized", _gather, bits=4, block_size=128, gather_axis=0, quantize_axis=1),
    declare(
        "MatMulNBits",
        _matmul,
        K=Required(int),
        N=Required(int),
        accuracy_level=0,
        bits=4,
        block_size=Required(int),
        weight_prepacked=0,
    ),
]
