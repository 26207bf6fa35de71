"""Weights for random graphs, plain and quantised, and moves that read the quantised ones."""

import math

import numpy as np

from dynfuse.ir.bounded import at_most, highest
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic
from tests.support.random_moves import move, need, with_size

MOVES = {}

MOST_WEIGHTS = 200_000
_GROUPS = [*[32] * 8, 16, 64, 64, 128, 1, 3, 8, 20, 48, 10_000]


def any_packing(draw, plain=0.4):
    """A way to store weights. Products that share one may share a kernel."""
    if draw.chance(plain):
        return None
    kind = draw.pick([4, 4, 4, 8, 8, 8, "per row", "per group"])
    return kind, draw.pick(_GROUPS)


def weights(draw, shape, dtype, packing):
    """Scaled so that a product along the last axis keeps its input's size, by a power of two to be exact."""
    need(at_most(math.prod(shape), MOST_WEIGHTS))
    size = 2.0 ** -min(highest(shape[-1]).bit_length() // 2, 4)

    def plain(shape, _=None):
        return np.round(draw.noise.standard_normal(shape) * 4) / 4 * size

    if is_symbolic(shape):  # Only constants are packed.
        return draw.made(plain, shape, dtype)
    kind, group = packing or (None, None)
    if isinstance(kind, str):
        return _dequantized(draw, shape, dtype, size, group if kind == "per group" else None)
    array = plain(shape)
    if not kind:
        return draw.given(array, dtype, draw.chance(0.95))
    # Neighbouring groups get different scales, so that taking the wrong one shows.
    return draw.op(
        "quantized", draw.given(array * _spread(draw, shape, group), dtype, True), bits=kind, group=group
    )


def _spread(draw, shape, group):
    factors = draw.noise.choice([0.5, 0.75, 1, 1.25], with_size(shape, -1, -(-shape[-1] // group)))
    return factors[..., np.arange(shape[-1]) // group]


def _dequantized(draw, shape, dtype, size, group):
    axis = draw.random.randrange(len(shape)) if draw.chance(0.2) else -1 if group else 0
    scales = (
        with_size(shape, axis, -(-shape[axis] // group)) if group else draw.pick([(shape[axis],)] * 4 + [()])
    )
    codes = draw.pick([DType.I8, DType.I8, DType.I8, DType.U8, DType.I32])
    middle = 128 if codes is DType.U8 else 0
    q = draw.fresh(shape, codes, draw.chance(0.9), middle - 128, middle + 128)
    scale = draw.given(
        draw.noise.choice([-1, 0.5, 0.75, 1, 1.5], scales) * size / 64, dtype, draw.chance(0.9)
    )
    zero = draw.fresh(draw.pick([scales, ()]), draw.pick([codes, dtype]), True, middle - 8, middle + 8)
    zeros = [zero] if middle or draw.chance(0.2) else []
    if not zeros and draw.chance(0.3):
        zeros = [0, draw.given(draw.noise.choice([-1, 0.5, 0.25], scales) * size, dtype, draw.chance(0.9))]
    return draw.op("dequantize", q, scale, *zeros, axis=axis, **({"group": group} if group else {}))


@move(6, MOVES)
def read_packed(draw, x):
    """Later moves read the weights too, through views and in every family."""
    shape, dtype, packing = draw.shape(x), draw.dtype(x), any_packing(draw, plain=0)
    need(shape and dtype.is_float)
    width = draw.pick([draw.any_size(), draw.any_size(), 72, 136])
    match draw.pick(["linear", "linear", "matmul", "on the left", "gather", "convolution", "map", "whole"]):
        case "linear":
            for _ in range(draw.pick([1, 1, 2, 3])):
                draw.op("linear", x, weights(draw, (width, shape[-1]), dtype, packing))
        case "matmul":
            draw.op("matmul", x, weights(draw, (shape[-1], width), dtype, packing))
        case "on the left":
            draw.op("matmul", weights(draw, (width, shape[-2:][0]), dtype, packing), x)
        case "gather":
            table = weights(draw, (width, shape[-1]), dtype, packing)
            axis = draw.pick([0, 0, 0, 1])
            limit = draw.shape(table)[axis]
            need(limit)
            draw.op(
                "gather", table, draw.fresh((draw.any_size(),), DType.I32, False, -limit, limit), axis=axis
            )
            if draw.chance(0.5):
                draw.op("linear", x, table)
        case "convolution":
            need(len(shape) == 4)
            draw.op("conv2d", x, weights(draw, (width, 3, 3, shape[-1]), dtype, packing), padding=1)
        case "map":
            draw.op("mul", x, weights(draw, shape[draw.random.randrange(len(shape)) :], dtype, packing))
        case "whole":
            bits, group = draw.pick([4, 8, 16]), draw.pick(_GROUPS)
            draw.op("quantized", draw.fresh(shape, dtype, True), bits=bits, group=group)
