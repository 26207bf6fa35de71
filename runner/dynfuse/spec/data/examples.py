"""Data sets, which are read a few examples at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import convert
from dynfuse.spec.data.rows import Rows, rows_behind


class Examples(Protocol):
    """Any number of threads may read at once."""

    @property
    def is_array(self) -> bool:
        """Whether reading them all at once is cheap, as it is for an array. Otherwise they always stream."""

    def shape_of(self, example: int) -> Shape: ...

    def take(self, examples: Array) -> Array:
        """Those at these positions, which have one shape, along a new first axis in the tensor's dtype."""


@dataclass(frozen=True)
class ArrayExamples:
    """Of an array in memory, in a memory map, or in a file."""

    array: Array | Rows
    dtype: DType
    is_array: bool = True

    @cached_property
    def _rows(self) -> Array | Rows:
        mapped = None if isinstance(self.array, Rows) else rows_behind(self.array)
        return mapped if mapped and mapped.are_separate else self.array

    def shape_of(self, example: int) -> Shape:
        return self.array.shape[1:]

    def take(self, examples: Array) -> Array:
        # An array's own `take` would first copy all of it, unless it is contiguous.
        return convert(self._rows[examples], self.dtype)


@dataclass(frozen=True)
class ExplainedExamples:
    """Any fault is raised inside `explained`, which says whose data it is in."""

    examples: Examples
    explained: Callable[[], AbstractContextManager[None]]

    @property
    def is_array(self) -> bool:
        return self.examples.is_array

    def shape_of(self, example: int) -> Shape:
        return self.examples.shape_of(example)

    def take(self, examples: Array) -> Array:
        with self.explained():
            return self.examples.take(examples)
