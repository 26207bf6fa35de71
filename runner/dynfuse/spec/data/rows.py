"""Reads rows of an array that lies in a file.

A memory map would keep its pages resident, and would kill the process if its file were cut short.
"""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, Shape

#: A block is read whole if that is cheaper than a call for each row that is wanted from it.
_BLOCK_BYTES = 1 << 20
#: What could be copied in the time of one call.
_CALL_BYTES = 8 << 10


def stamp_of(file: str | Path | int) -> tuple[int, int]:
    """Changes when the file is written."""
    status = os.stat(file)  # noqa: PTH116
    return status.st_mtime_ns, status.st_size


def changed(name: object) -> SpecError:
    return SpecError(f"'{name}' has changed since it was first read")


@dataclass
class Rows:
    """Any number of threads may read at once."""

    path: Path
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    #: In bytes. None is for row-major order.
    strides: tuple[int, ...] | None = None
    _stamp: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        self._stamp = stamp_of(self.path)
        row_major = [
            self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))
        ]
        self._step, *self._inner = self.strides or row_major
        reaches = ((size - 1) * stride for size, stride in zip(self.shape[1:], self._inner, strict=True))
        #: The bytes from a row's first element to the end of its last.
        self._length = self.dtype.itemsize + sum(reaches)
        #: Whether a row can be read without much of the others, as it can't in column-major order.
        self.are_separate = (
            0 not in self.shape
            and self._step > 0
            and min(self._inner, default=0) >= 0
            and self._length <= max(self._step, row_major[0])
        )

    def __getitem__(self, rows: Array) -> Array:
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < self.shape[0]:
            raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among {self.shape[0]}")
        taken = np.empty((len(rows), self._length), np.uint8)
        with self._opened() as file:
            self._read(file, rows, taken)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, taken, 0, (self._length, *self._inner))

    def run(self, rows: slice) -> Array:
        """Adjacent rows of an array in row-major order, with no copy on the way."""
        taken = np.empty((rows.stop - rows.start, *self.shape[1:]), self.dtype)
        with self._opened() as file:
            self._fill(file, taken.reshape(-1).view(np.uint8).data, self.offset + rows.start * self._step)
        return taken

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with FileIO(self.path) as file:
                yield file.fileno()
                if stamp_of(file.fileno()) != self._stamp:
                    raise changed(self.path)
        except OSError as error:
            raise SpecError(f"cannot read '{self.path}': {error.strerror}") from error

    def _read(self, file: int, rows: Array, taken: Array) -> None:
        order = np.argsort(rows)
        blocks = rows[order] * self._step // _BLOCK_BYTES
        _, firsts, counts = np.unique(blocks, return_index=True, return_counts=True)
        is_dense = counts * _CALL_BYTES >= _BLOCK_BYTES
        for first, count in zip(firsts[is_dense], counts[is_dense], strict=True):
            places = order[first : first + count]
            low, high = rows[places[[0, -1]]].tolist()
            span = np.empty((high - low) * self._step + self._length, np.uint8)
            self._fill(file, span.data, self.offset + low * self._step)
            block = np.ndarray((high - low + 1, self._length), np.uint8, span, 0, (self._step, 1))
            taken[places] = block[rows[places] - low]
        places, flat, length = order[np.repeat(~is_dense, counts)], taken.reshape(-1).data, self._length
        positions = self.offset + rows[places] * self._step
        buffers = ([flat[start : start + length]] for start in (places * length).tolist())
        counts = np.fromiter(map(_preadv, repeat(file), buffers, positions.tolist()), np.int64)
        for short in np.flatnonzero(counts < length):
            self._fill(file, taken[places[short]].data, int(positions[short]))

    def _fill(self, file: int, buffer: memoryview, position: int) -> None:
        """A call may read less than it is asked to."""
        while buffer:
            if not (count := _preadv(file, [buffer], position)):
                raise changed(self.path)
            buffer, position = buffer[count:], position + count


def _seek_and_read(descriptor: int, buffers: list[memoryview], position: int) -> int:
    with FileIO(descriptor, closefd=False) as file:
        file.seek(position)
        return file.readinto(*buffers)


#: Windows lacks it.
_preadv = getattr(os, "preadv", _seek_and_read)


def rows_behind(array: Array) -> Rows | None:
    """Those of the file that a memory map shows, if it is still there. Only Linux says which file that is."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if not (isinstance(owner, mmap.mmap) and (maps := Path("/proc/self/maps")).exists()):
        return None
    address = array.ctypes.data
    for line in maps.read_bytes().splitlines():
        addresses, access, offset, _, _, *name = os.fsdecode(line).split(maxsplit=5)
        start, end = (int(each, 16) for each in addresses.split("-"))
        # A private map may have been written to, and then differs from its file.
        if start <= address < end and access.endswith("s") and name and (path := Path(*name)).is_file():
            return Rows(path, int(offset, 16) + address - start, array.shape, array.dtype, array.strides)
    return None
