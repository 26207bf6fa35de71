"""Reads entries such as `experts.0.weight` and `experts.1.weight` as one array, named `experts.*.weight`."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.files import DataFile
from dynfuse.spec.data.formats import AS_STORED, Wanted
from dynfuse.spec.data.quantized.packing import Packing, Part


class NumberedEntries(DataFile):
    """They lie along a new first axis, and may come from several shards."""

    def __init__(self, file: DataFile, key: str) -> None:
        self.name, self.path, self.keys = file.name, file.path, (key,)
        self._identity = file, key
        self._entries = {each: file.holder(each) for each in file.numbered(key)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NumberedEntries) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def describe(self, key: str, wanted: Wanted = AS_STORED) -> tuple[Shape, DType]:
        described = {each: file.describe(each, wanted) for each, file in self._entries.items()}
        first, (shape, dtype) = next(iter(described.items()))
        if odd := next((each for each in described if described[each] != (shape, dtype)), None):
            raise SpecError(f"'{odd}' and '{first}' of '{self.name}' differ in their shapes or dtypes")
        return (len(described), *shape), dtype

    def read(self, key: str, wanted: Wanted = AS_STORED) -> Array:
        return self._stacked(lambda file, each: file.read(each, wanted))

    def rows(self, key: str) -> None:
        return None

    def packing(self, key: str) -> Packing | None:
        packings = {file.packing(each) for each, file in self._entries.items()}
        if any(each and Part.GROUPS in each.parts for each in packings):
            raise SpecError(f"the entries '{key}' of '{self.name}' use act-order, so they cannot be stacked")
        # Zero points are left out where all of an entry's are 0, but they can still be read.
        parts = tuple(part for part in Part if any(each and part in each.optional_parts for each in packings))
        first, *others = {each and replace(each, optional_parts=parts) for each in packings}
        if others or (first and first.is_transposed):
            raise SpecError(f"the entries '{key}' of '{self.name}' are not quantised alike, along their rows")
        return first and replace(first, shape=(len(self._entries), *first.shape))

    def read_part(self, key: str, part: Part) -> Array:
        return self._stacked(lambda file, each: file.read_part(each, part))

    def _stacked(self, read: Callable[[DataFile, str], Array]) -> Array:
        """One entry is read at a time, so none is held twice."""
        arrays = (read(file, each) for each, file in self._entries.items())
        first = next(arrays)
        stack = np.empty((len(self._entries), *first.shape), first.dtype)
        stack[0] = first
        for position, array in enumerate(arrays, start=1):
            stack[position] = array
        return stack

    def stamp(self) -> Hashable:
        return tuple(file.stamp() for file in dict.fromkeys(self._entries.values()))

    @cached_property
    def sha256(self) -> str:
        hashes = [file.sha256 for file in dict.fromkeys(self._entries.values())]
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()
