"""Moves for random graphs that multiply 8-bit codes, and that quantise the results again."""

import math

import numpy as np

from dynfuse.ir.bounded import at_most, is_multiple
from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic
from tests.support.random_moves import move, need, with_size
from tests.support.random_weights import MOST_WEIGHTS

MOVES = {}

_INTEGERS, _FLOATS = [CodeFormat.I8, CodeFormat.U8], [CodeFormat.E4M3, CodeFormat.E4M3, CodeFormat.E5M2]


def _factors(draw, shape, own, axis, may_have_blocks):
    """A scale, perhaps a zero point, and their attributes. The scales keep most sums exact."""
    block = draw.pick([32, 128])
    if may_have_blocks and is_multiple(shape[-1], block) and draw.chance(0.5):
        sizes, attributes = with_size(shape, -1, shape[-1] // block), {"group": block}
    else:
        sizes, attributes = draw.pick([(), (shape[axis],)]), {"axis": axis}
    scale = draw.made(lambda sizes, _: draw.noise.choice([1, 1, 2, -1], sizes) / 16, sizes, DType.F32)
    if own.is_float or draw.chance(0.5):
        return [scale], attributes
    limits = own.dtype.lowest, own.dtype.highest
    zero = draw.fresh(draw.pick([(), sizes]), own.dtype, None, limits[0], limits[1] + 1)
    return [scale, draw.pick([zero, zero, limits[0], sum(limits) // 2])], attributes


def _dequantized(draw, codes, own, factors, attributes, dtype):
    packing = {"format": own.value} if own.is_float else {}
    return draw.op("dequantize", codes, *factors, **attributes, **packing, to=dtype.value)


def _rounded(draw, x, formats, axis=0, may_have_blocks=False):
    """`x`, quantised and dequantised."""
    own, dtype = draw.pick(formats), draw.dtype(x)
    factors, attributes = _factors(draw, draw.shape(x), own, axis, may_have_blocks)
    # An 8-bit float keeps the sign of a zero, which most operators leave open.
    codes = draw.op(
        "quantize", draw.op("add", x, 0.125) if own.is_float else x, *factors, **attributes, to=own.value
    )
    return _dequantized(draw, codes, own, factors, attributes, dtype)


def _codes(draw, shape, own):
    def make(shape, _):
        if own.is_float:
            return np.round(draw.noise.standard_normal(shape) * 8).astype(own.numpy).view(np.uint8)
        return draw.noise.integers(own.dtype.lowest, own.dtype.highest + 1, shape)

    need(at_most(math.prod(shape), MOST_WEIGHTS))
    return draw.made(make, shape, own.dtype, not is_symbolic(shape) and draw.chance(0.8))


def _weights(draw, shape, dtype, formats, may_have_blocks=False):
    own = draw.pick(formats)
    return _dequantized(
        draw, _codes(draw, shape, own), own, *_factors(draw, shape, own, 0, may_have_blocks), dtype
    )


@move(5, MOVES)
def multiply_codes(draw, x):
    shape, dtype = draw.shape(x), draw.dtype(x)
    need(len(shape) > 1 and dtype.is_float)
    formats, width = draw.pick([_INTEGERS, _INTEGERS, _FLOATS]), draw.pick([draw.any_size(), 32, 64, 72, 136])
    if len(shape) == 4 and draw.chance(0.6):
        kernel, groups = draw.pick([1, 3, 3]), draw.pick([1, 1, 1, shape[-1]])
        outputs = width if groups == 1 else groups
        w = _weights(draw, (outputs, kernel, kernel, shape[-1] if groups == 1 else 1), dtype, formats)
        window = {"padding": draw.pick([0, 1, 1, 2]), "stride": draw.pick([1, 1, 2]), "groups": groups}
        y = draw.op("conv2d", _rounded(draw, x, formats), w, **window)
    else:
        has_blocks = draw.chance(0.4)
        if has_blocks or draw.chance(0.4):  # Few of the usual sizes are whole tiles of bytes.
            x = draw.operand(shape := with_size(shape, -1, draw.pick([32, 128, 256, 384])), dtype)
        rounded = _rounded(draw, x, formats, draw.pick([0, -2, -2, -1]), has_blocks)
        w = _weights(draw, (width, shape[-1]), dtype, formats, has_blocks)
        y = draw.op("linear", rounded, w, *[draw.operand((width,), dtype)][: draw.chance(0.5)])
    if draw.chance(0.5):
        _rounded(draw, draw.op("relu", y) if draw.chance(0.5) else y, formats, -1)


@move(2, MOVES)
def multiply_integers(draw, x):
    def widened(shape):
        own = draw.pick(_INTEGERS)
        wide = draw.op("cast", _codes(draw, shape, own), to="i32")
        zero = draw.op("cast", draw.fresh((), own.dtype), to="i32") if draw.chance(0.4) else None
        return draw.op("sub", wide, zero) if zero else wide

    shape = draw.shape(x)
    need(len(shape) > 1)
    batch = shape[:-2] if draw.chance(0.3) else ()
    draw.op("matmul", widened(shape), widened((*batch, shape[-1], draw.pick([draw.any_size(), 64, 136]))))
