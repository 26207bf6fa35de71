"""Decodes a large tensor a few rows at a time, so that each step's temporaries stay in the cache."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dynfuse.ir.dtypes import Array

_CHUNK_BYTES = 1 << 19
#: More threads would only wait for Python's lock.
_MOST_THREADS = 4


def decoded_in_chunks(count: int, row_bytes: int, decode: Callable[[slice], Array]) -> Array:
    """A matrix of `count` rows. `row_bytes` is a row's size before it is decoded."""
    first, step = decode(slice(0, min(count, 1))), max(_CHUNK_BYTES // max(row_bytes, 1), 1)
    array = np.empty((count, first.size), first.dtype)

    def fill(start: int) -> None:
        chunk = slice(start, min(start + step, count))
        array[chunk] = decode(chunk).reshape(array[chunk].shape)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(fill, range(0, count, step)))
    return array
