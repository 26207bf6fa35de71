"""Fourier transforms, as matrix products. A last axis holds real parts, and perhaps imaginary ones."""

import math

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.onnx_import.converters.context import Converters, NodeContext
from dynfuse.onnx_import.element_types import read_dtype
from dynfuse.onnx_import.model_trace import ModelTrace
from dynfuse.ops.rules import inverse_order, require
from dynfuse.tracing.values import Value

#: A longer transform is made of shorter ones.
_LONGEST_DIRECT = 512
_LONGEST = 1 << 24


def _roots(steps: Array, length: int) -> Array:
    """exp(-2 pi i steps / length). Parts that should be 0 are."""
    return np.asarray(np.exp(-2j * np.pi * (steps % length) / length).round(15))


def _transform(trace: ModelTrace, x: Value, length: int, sign: int, bins: int) -> Value:
    """The first `bins` of the unscaled transform of `x`, which is [..., at most `length`, 1 or 2].

    A `sign` of -1 makes it the inverse.
    """
    *batch, given, parts = x.shape
    assert isinstance(given, int) and isinstance(parts, int)
    if length <= _LONGEST_DIRECT:
        roots = _roots(sign * np.outer(np.arange(bins), np.arange(given)), length)
        blocks = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :parts]
        matrix = trace.array(blocks.transpose(2, 0, 3, 1).reshape(2 * bins, given * parts), x.dtype)
        y = trace.call("linear", trace.reshape(x, (*batch, given * parts)), matrix)
        return trace.reshape(y, (*batch, bins, 2))
    x = _resized(trace, trace.reshape(x, (math.prod(batch), given, parts)), length)
    factor = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    y = (
        _by_factors(trace, x, factor, length // factor, sign)
        if factor > 1
        else _by_chirp(trace, x, length, sign)
    )
    return trace.reshape(_resized(trace, y, bins), (*batch, bins, 2))


def _by_factors(trace: ModelTrace, x: Value, rows: int, columns: int, sign: int) -> Value:
    """Cooley and Tukey's: transform the columns of a matrix, twiddle, and transform its rows."""

    def swapped(matrices: Value) -> Value:
        return trace.call("transpose", matrices, perm=[0, 2, 1, 3])

    y = _transform(
        trace, swapped(trace.reshape(x, (x.shape[0], rows, columns, x.shape[2]))), rows, sign, rows
    )
    y = _times(trace, y, _roots(sign * np.outer(np.arange(columns), np.arange(rows)), rows * columns))
    y = _transform(trace, swapped(y), columns, sign, columns)
    return trace.reshape(swapped(y), (x.shape[0], rows * columns, 2))


def _by_chirp(trace: ModelTrace, x: Value, length: int, sign: int) -> Value:
    """Bluestein's, for a prime length: a convolution, by transforms whose length is a power of two."""
    padded, chirp = 1 << (2 * length).bit_length(), _roots(sign * np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(trace, _times(trace, x, chirp), padded, 1, padded)
    y = _transform(trace, _times(trace, spectrum, np.fft.fft(kernel) / padded), padded, -1, length)
    return _times(trace, y, chirp)


def _times(trace: ModelTrace, x: Value, factors: Array) -> Value:
    """The product with complex constants."""

    def term(part: int, by: Array) -> Value:
        pairs = trace.array(np.stack([by.real, by.imag], -1), x.dtype)
        return trace.call("mul", trace.cut(x, -1, part, part + 1), pairs)

    return (
        term(0, factors) if x.shape[-1] == 1 else trace.call("add", term(0, factors), term(1, 1j * factors))
    )


def _resized(trace: ModelTrace, x: Value, length: int) -> Value:
    """Cut, or padded with zeros."""
    if x.shape[-2] >= length:
        return x if x.shape[-2] == length else trace.cut(x, -2, 0, length)
    return trace.call("pad", x, pads=[*[[0, 0]] * (x.rank - 2), [0, length - x.shape[-2]], [0, 0]])


def _require_signal(node: NodeContext, x: Value, length: int) -> None:
    require(x.dtype.is_float, f"its input must hold floats, but is {x.dtype}")
    require(node.fixed(x.shape[-1], "its last axis") in (1, 2), "its last axis must have size 1 or 2")
    require(0 < length <= _LONGEST, f"its length must be from 1 to {_LONGEST:,}, but is {length}")


def _dft(node: NodeContext, x: Value, given: Value | None = None, along: Value | None = None) -> Value:
    trace, default = node.trace, node["axis"] if node.version < 20 else -2
    axis = node.axis(x.rank, node.number(along, "its axis") if along else default)
    require(axis < x.rank - 1, "its last axis holds real and imaginary parts, and cannot be transformed")
    size, is_real = node.fixed(x.shape[axis], "its length"), node["inverse"] and node["onesided"]
    length = node.number(given, "its length") if given else 2 * (size - 1) if is_real else size
    _require_signal(node, x, length)
    order = [*(each for each in range(x.rank - 1) if each != axis), axis, x.rank - 1]
    y = trace.transpose(trace.cast(x, x.dtype.computed), order)
    y = _resized(trace, y, kept := min(size, length // 2 + 1 if is_real else length))
    if is_real:
        # Each bin stands for its mirror image too, unless it is its own.
        y = node.call("mul", y, trace.array(1 + (2 * np.arange(kept)[:, None] % length > 0), y.dtype))
    bins = length // 2 + 1 if node["onesided"] and not is_real else length
    y = _transform(trace, y, length, -1 if node["inverse"] else 1, bins)
    y = trace.cut(y, -1, 0, 1) if is_real else y
    y = node.call("div", y, length) if node["inverse"] else y
    return trace.cast(trace.transpose(y, inverse_order(order)), x.dtype)


def _stft(
    node: NodeContext, x: Value, hop: Value, window: Value | None = None, given: Value | None = None
) -> Value:
    trace, call, step = node.trace, node.call, node.number(hop, "its frame_step")
    # PyTorch leaves out the axis of the parts.
    x = trace.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    require(x.rank == 3 and step > 0, "it needs a signal shaped [batch, length, 1 or 2], and a positive step")
    default = window.shape[0] if window else x.shape[1]
    length = node.number(given, "its frame_length") if given else node.fixed(default, "its frame_length")
    _require_signal(node, x, length)
    require(length <= x.shape[1], f"its frames of {length} are longer than its signal")
    count = (x.shape[1] - length) // step + 1
    starts = trace.reshape(call("mul", call("arange", stop=count), step), (count, 1))
    frames = call("gather", x, call("add", starts, call("arange", stop=length)), axis=1)
    frames = trace.cast(frames, x.dtype.computed)
    if window:
        frames = call("mul", frames, trace.reshape(trace.cast(window, frames.dtype), (length, 1)))
    bins = length // 2 + 1 if node["onesided"] else length
    return trace.cast(_transform(trace, frames, length, 1, bins), x.dtype)


def _mel_weights(node: NodeContext, *numbers: Value) -> Value:
    """Triangles between bins that are evenly spaced in mels, and rounded down."""
    bands, length, rate, low, high = (node.number(each, "each of its inputs") for each in numbers)
    bins = length // 2 + 1
    require(min(bands, length, rate) > 0 and bands * bins <= _LONGEST, "its sizes are out of range")
    require(0 <= low <= high < math.inf, "its edges are out of range")
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right, at = edges[:-2], edges[1:-1], edges[2:], np.arange(bins)[:, None]
    rising, falling = (at - left) / np.maximum(peak - left, 1), (right - at) / np.maximum(right - peak, 1)
    slopes = np.where(at == peak, 1, np.where(at < peak, rising, falling).clip(0))
    return node.trace.array(slopes, read_dtype(node["output_datatype"]))


CONVERTERS: Converters = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
