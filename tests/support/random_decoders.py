"""Moves that draw a decoder's layers and their parts.

A layer's `x` is shaped (batch, rows, width). No row depends on a later one, and only an `Extent` tells how
many there are, so a layer also holds for other lengths and for padded ones.
"""

import math
from typing import NamedTuple

import numpy as np

from dynfuse.ir.bounded import at_most
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic
from tests.support.random_moves import is_finite, move, need
from tests.support.random_weights import MOST_WEIGHTS, any_packing, weights

MOVES = {}

FLOATS = [DType.F32, DType.F32, DType.F16, DType.F16, DType.BF16]
#: Most are whole chunks of 4-bit weights, which are streamed as they lie.
WIDTHS = [3, 8, 16, 33, 48, 72, 32, 32, 64, 64, 64, 96, 96, 128, 128, 192]


class Extent(int):
    """An attribute that follows the number of a tensor's rows."""

    def __new__(cls, draw, tensor):
        if is_symbolic(rows := draw.shape(tensor)[1]):
            return rows
        extent = super().__new__(cls, rows)
        extent.tensor = tensor
        return extent

    def __repr__(self):
        return f"{self.tensor}.shape[1]"


class Cursor(NamedTuple):
    """Where a layer's rows go in its caches."""

    #: A scalar, or one for each batch entry.
    position: str
    #: Of the rows that are no padding; None for all.
    count: str | None
    capacity: int


def project(draw, x, width):
    dtype, inner = draw.dtype(x), draw.shape(x)[-1]
    packing = draw.packing if draw.chance(0.9) else any_packing(draw)
    if draw.chance(0.1):
        return draw.op("matmul", x, weights(draw, (inner, width), dtype, packing))
    bias = [draw.fresh((width,), dtype, True)] if draw.chance(0.15) else []
    return draw.op("linear", x, weights(draw, (width, inner), dtype, packing), *bias)


def normalized(draw, x):
    name, count = draw.pick(
        [("rms_norm", 1)] * 4 + [("rms_norm", 0), ("layer_norm", 2), ("softmax", 0), (None, 0)]
    )
    affine = [draw.fresh(draw.shape(x)[-1:], draw.dtype(x), True) for _ in range(count)]
    return draw.op(name, x, *affine) if name else x


def gated(draw, x, width):
    if draw.chance(0.75):
        gate, up = project(draw, x, width), project(draw, x, width)
    else:
        gate, up = draw.op("split", project(draw, x, 2 * width), parts=2, results=2)
    return draw.op("mul", draw.op(draw.pick(["silu", "silu", "gelu", "relu"]), gate), up)


def feed_forward_layer(draw, x):
    hidden = gated(draw, normalized(draw, x), draw.pick(WIDTHS))
    return draw.op("add", x, project(draw, hidden, draw.shape(x)[-1]))


def _rotation(draw, x, position, size):
    """A function that rotates heads of this size by the positions of the rows of `x`."""
    first = draw.op("reshape", position, shape=[-1, 1, 1]) if draw.shape(position) else position
    rows = draw.op("add", first, draw.op("arange", stop=Extent(draw, x), dtype=draw.dtype(position).value))
    column = draw.op("reshape", draw.op("cast", rows, to="f32"), shape=[*draw.shape(rows)[:-1], -1, 1])
    pairs, interleaved = draw.pick([size // 2, size // 2, max(size // 4, 1)]), draw.chance(0.3)
    angles = draw.op("mul", column, draw.given(np.geomspace(0.5, 0.001, pairs), DType.F32, True))
    cos, sin = (draw.op("cast", draw.op(name, angles), to=draw.dtype(x).value) for name in ("cos", "sin"))
    return lambda heads: draw.op("rotary_embedding", heads, cos, sin, interleaved=interleaved)


def _cached(draw, heads, cursor):
    batch, count, _, size = draw.shape(heads)

    def filled(shape, real):
        starts = np.ravel(real(cursor.position))
        is_unwritten = (np.arange(shape[2]) >= starts[:, None])[:, None, :, None]
        past = draw.noise.standard_normal(shape) if starts.any() else np.zeros(shape)
        return np.where(is_unwritten, draw.pick([0, np.nan]), past)

    shape = batch, count, cursor.capacity, size
    cache = draw.made(filled, shape, draw.dtype(heads), False, depends_on=[cursor.position])
    written = draw.op("update", cache, heads, cursor.position, *filter(None, [cursor.count]), axis=2)
    draw.carry(cache, written)
    return written


def attention_layer(draw, x, cursor):
    batch, _, width = draw.shape(x)
    size, key_heads = draw.pick([2, 8, 16, 16, 24, 32, 64, 64]), draw.pick([1, 1, 2, 3])
    counts = [key_heads * draw.pick([1, 2, 3]), key_heads, key_heads]
    need(at_most(batch * key_heads * cursor.capacity * size, 100_000))
    source, widths = normalized(draw, x), [count * size for count in counts]
    if draw.chance(0.75):
        parts = [project(draw, source, each) for each in widths]
    else:
        parts = draw.op("split", project(draw, source, sum(widths)), sizes=widths, results=3)
    q, k, v = (
        draw.op("transpose", draw.op("reshape", part, shape=[batch, -1, count, size]), perm=[0, 2, 1, 3])
        for part, count in zip(parts, counts, strict=True)
    )
    need(is_finite(draw, q, k, v))
    if draw.chance(0.8):
        q, k = map(_rotation(draw, x, cursor.position, size), (q, k))
    mixed = draw.op("attention", q, _cached(draw, k, cursor), _cached(draw, v, cursor), None, cursor.position)
    joined = draw.op("reshape", draw.op("transpose", mixed, perm=[0, 2, 1, 3]), shape=[batch, -1, widths[0]])
    return draw.op("add", x, project(draw, joined, width))


def _few_rows(draw, x, widths):
    """`x` if it has few enough rows, or else a new tensor."""
    shape = draw.shape(x)
    is_plain = draw.dtype(x).is_float and shape and all(shape) and not is_symbolic(shape)
    if is_plain and math.prod(shape[:-1]) <= 4 <= shape[-1] // 4:
        return draw.op("reshape", x, shape=[1, -1, shape[-1]])
    leading = draw.pick([(1, 1), (1, 1), (8, 1), (1, 2), (2, 1), (1, 3), (2, 2), (4, 1), (1, 5), (2, 17)])
    return draw.fresh((*map(draw.or_sized, leading), draw.pick(widths)), draw.pick(FLOATS), False)


@move(14, MOVES)
def product_of_few_rows(draw, x):
    """Long sums and many columns too, with the prologues and epilogues of a decoder."""
    x = _few_rows(draw, x, [*WIDTHS, 257, 576, 1031, 2048, 4100])
    source = normalized(draw, x)
    width = min(draw.pick([*WIDTHS, 1, 2, 130, 520, 1031]), MOST_WEIGHTS // 2 // draw.shape(x)[-1])
    match draw.pick(["plain", "gate", "residual", "rotary", "siblings", "argmax"]):
        case "plain":
            project(draw, source, width)
        case "gate":
            gated(draw, source, width)
        case "residual":
            y = project(draw, source, width)
            draw.op("add", draw.operand(draw.shape(y), draw.dtype(y)), y)
        case "rotary":
            position = draw.fresh((), DType.I64, low=0, high=9)
            _rotation(draw, x, position, max(width, 2))(project(draw, source, width))
        case "siblings":
            widths = [draw.pick([width, width, draw.pick(WIDTHS)]) for _ in range(draw.pick([2, 3, 4]))]
            first, *_, last = (project(draw, source, each) for each in widths)
            name, attributes = draw.pick([("sub", {}), ("sub", {}), ("concat", {"axis": -1})])
            draw.op(name, first, last, **attributes)
        case "argmax":
            draw.op("argmax", project(draw, source, width), axis=-1)


@move(3, MOVES)
def decoder_layer(draw, x):
    x = _few_rows(draw, x, WIDTHS)
    batch, rows, _ = draw.shape(x)
    if draw.chance(0.7):
        past = draw.or_sized(draw.pick([0, 5, 70, 300]))
        position = draw.fresh(draw.pick([(), (), (batch,)]), DType.I64, False, 0, past + 1)
        x = attention_layer(draw, x, Cursor(position, None, past + rows))
    if draw.chance(0.5):
        feed_forward_layer(draw, x)
