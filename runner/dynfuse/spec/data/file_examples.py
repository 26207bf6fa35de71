"""A data set with a file for each example."""

import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import convert, dtype_of
from dynfuse.spec.data.file_sets import FileSet
from dynfuse.spec.data.files import DataFile
from dynfuse.spec.data.formats import Wanted
from dynfuse.spec.data.rows import changed


@dataclass(frozen=True)
class FileExamples:
    files: FileSet
    #: The entry of each file. Without a key it is the only one, or that with the tensor's name.
    key: str | None
    tensor: str
    wanted: Wanted
    #: A row for each file.
    shapes: Array
    dtype: DType
    is_array: bool = False

    @property
    def varying_axes(self) -> tuple[int, ...]:
        return tuple((1 + np.flatnonzero((self.shapes != self.shapes[0]).any(axis=0))).tolist())

    def shape_of(self, example: int) -> Shape:
        return tuple(self.shapes[example].tolist())

    def take(self, examples: Array) -> Array:
        first = examples[0] if len(examples) else 0
        for other in examples[(self.shapes[examples] != self.shapes[first]).any(axis=1)]:
            shapes = [f"is {list(self.shape_of(each))}" for each in (first, other)]
            raise _mismatch(self.files, (first, other), shapes, "only batches of size 1 may differ in shape")
        taken = np.empty((len(examples), *self.shape_of(first)), self.dtype.numpy)
        for place, example in enumerate(examples.tolist()):
            taken[place] = self._read(example)
        return taken

    def _read(self, example: int) -> Array:
        self.files.refuse_change(example)
        file = _open(self.files, example)
        elements = file.read(file.choose_key(self.key, self.tensor), replace(self.wanted, dtype=self.dtype))
        self.files.refuse_change(example)
        if elements.shape != self.shape_of(example):
            raise changed(file.name)
        try:
            return convert(elements, self.dtype)
        except SpecError as error:
            raise SpecError(f"'{file.name}': {error.cause}") from None


def survey(files: FileSet, key: str | None, tensor: str, wanted: Wanted) -> FileExamples:
    """Reads the header of every file, so that a run need not stop halfway at one that does not belong."""
    dtypes, first_of_sort = set(), dict[str, int]()
    shapes = array.array("q")
    for example in range(len(files)):
        file = _open(files, example)
        shape, dtype, units = file.peek(file.choose_key(key, tensor), wanted)
        first_of_sort.setdefault(f"has {units or f'the rank {len(shape)}'}", example)
        if len(first_of_sort) > 1:
            advice = "give a 'rate'" if files.kind == "sounds" else "the files must be alike in this"
            raise _mismatch(files, first_of_sort.values(), first_of_sort, advice)
        shapes.extend(shape)
        dtypes.add(dtype)
    table = np.array(shapes, np.int64).reshape(len(files), len(shape))
    return FileExamples(files, key, tensor, wanted, table, _holding(dtypes))


def _holding(dtypes: set[DType]) -> DType:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return dtype_of(np.result_type(*(np.float32 if each is DType.BF16 else each.numpy for each in dtypes)))


def _open(files: FileSet, example: int) -> DataFile:
    return DataFile(files.name_of(example), files.path / files.members[example])


def _mismatch(files: FileSet, examples: Iterable[int], traits: Iterable[str], advice: str) -> SpecError:
    first, other = (f"'{files.name_of(each)}' {trait}" for each, trait in zip(examples, traits, strict=True))
    return SpecError(f"{first}, but {other}; {advice}")
