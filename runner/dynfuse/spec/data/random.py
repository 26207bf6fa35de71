"""Random data. Its values are part of the spec format, so nothing here may change within a version.

NumPy guarantees PCG64's raw stream, but not what its distributions make of it. So the transforms are
our own, and use only arithmetic that gives the same bits everywhere.
"""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import NormalDist

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.spec.data.conversion import convert, is_all_finite

#: Elements drawn at a time: even, since a draw may serve two, and few enough to stay in the cache.
_CHUNK = 2**17
_THREADS = 6
_BINS = 2**16

_Draw = Callable[[np.random.PCG64, int], Array]


def normal(tensor: Tensor, seed: int, mean: float, std: float) -> Array:
    table = _quantile_table()

    def draw(stream: np.random.PCG64, count: int) -> Array:
        return _rounded(_standard_normal(_words(stream, count), *table) * std + mean, tensor.dtype)

    values = _fill(tensor, seed, "normal", draw)
    if tensor.dtype.is_float and not is_all_finite(values):
        raise SpecError(
            f"with mean {mean:g} and std {std:g}, a value would become infinite in {tensor.dtype}"
        )
    return values


def uniform(tensor: Tensor, seed: int, low: float, high: float) -> Array:
    def draw_integers(stream: np.random.PCG64, count: int) -> Array:
        span, raw = int(high) - int(low), stream.random_raw(count)
        offsets = raw % np.uint64(span) if span < 2**64 else raw
        return offsets + np.uint64(int(low) % 2**64)

    def draw_floats(stream: np.random.PCG64, count: int) -> Array:
        share = _words(stream, count) * 2.0**-32
        # Rounding may reach `high`, which is excluded.
        return np.minimum(_rounded(low * (1 - share) + high * share, tensor.dtype), largest)

    if not tensor.dtype.is_float:
        return _fill(tensor, seed, "uniform", draw_integers, per_draw=1)
    largest = _largest_below(high, tensor.dtype)
    return _fill(tensor, seed, "uniform", draw_floats)


def check_uniform(low: float, high: float, dtype: DType) -> None:
    if not low < high:
        raise SpecError(f"'low' ({low}) must be less than 'high' ({high}), which is excluded")
    if dtype.is_float:
        convert(np.array([low, high], np.float64), dtype)
    elif low % 1 or high % 1 or low < dtype.lowest or high > dtype.highest + 1:
        raise SpecError(f"{dtype} cannot hold the whole numbers from 'low' ({low}) up to 'high' ({high})")


def _fill(tensor: Tensor, seed: int, distribution: str, draw: _Draw, per_draw: int = 2) -> Array:
    identity = json.dumps([seed, tensor.name, tensor.shape, distribution])
    key = int.from_bytes(hashlib.sha256(identity.encode()).digest())
    flat = np.empty(tensor.size, tensor.dtype.numpy)

    def fill_chunk(start: int) -> None:
        stream = np.random.PCG64(key).advance(start // per_draw)
        with np.errstate(all="ignore"):
            flat[start : start + _CHUNK] = draw(stream, min(_CHUNK, flat.size - start))

    with ThreadPoolExecutor(_THREADS) as pool:
        others = pool.map(fill_chunk, range(_CHUNK, flat.size, _CHUNK))
        fill_chunk(0)
        list(others)
    return flat.reshape(tensor.shape)


def _words(stream: np.random.PCG64, count: int) -> Array:
    """Two 32-bit words from each draw, the low one first."""
    return stream.random_raw((count + 1) // 2).astype("<u8", copy=False).view("<u4")[:count]


def _standard_normal(words: Array, starts: Array, slopes: Array) -> Array:
    """The inverse of the distribution function: linear within each bin, and exact in the outer two."""
    bins = (words >> 16).astype(np.intp)
    values: Array = starts.take(bins) + slopes.take(bins) * (words & 0xFFFF)
    for position in np.flatnonzero(np.isnan(values)):
        values[position] = np.float32(NormalDist().inv_cdf((int(words[position]) + 0.5) / 2**32))
    return values


@cache
def _quantile_table() -> tuple[Array, Array]:
    # Rounding to f32 hides the last-place differences between maths libraries.
    inverse = NormalDist().inv_cdf
    inner = [inverse(edge / _BINS) for edge in range(1, _BINS)]
    edges = np.array([np.nan, *inner, np.nan], np.float32).astype(np.float64)
    return edges[:-1], np.diff(edges) / _BINS


def _rounded(values: Array, dtype: DType) -> Array:
    if dtype.is_float:
        # By way of f32, so that f16 data is exactly the f32 data, rounded.
        return values.astype(dtype.computed.numpy, copy=False).astype(dtype.numpy, copy=False)
    highest = np.floor(np.nextafter(float(dtype.highest + 1), 0))
    return np.clip(np.rint(values), dtype.lowest, highest).astype(dtype.numpy)


def _largest_below(limit: float, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        nearest = np.array(float(limit)).astype(dtype.numpy)
        return nearest if float(nearest) < limit else np.nextafter(nearest, np.array(-np.inf, dtype.numpy))
