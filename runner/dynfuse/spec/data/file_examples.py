"""A data set with a file for each example."""

import array
from collections.abc import Mapping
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

    def difference(self, examples: Array) -> str:
        """Names two of them whose shapes differ, if there are any."""
        shapes = self.shapes[examples]
        for other in examples[(shapes != shapes[:1]).any(axis=1)]:
            return _contrast(self.files, {f"is {list(self.shape_of(x))}": x for x in (examples[0], other)})
        return ""

    def take(self, examples: Array) -> Array:
        if difference := self.difference(examples):
            raise SpecError(f"{difference}; only batches of size 1 may differ in shape")
        shape = self.shape_of(examples[0] if len(examples) else 0)
        taken = np.empty((len(examples), *shape), self.dtype.numpy)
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
            raise SpecError(f"{_contrast(files, first_of_sort)}; {advice}")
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


def _contrast(files: FileSet, examples_by_trait: Mapping[str, int]) -> str:
    return ", but ".join(f"'{files.name_of(each)}' {trait}" for trait, each in examples_by_trait.items())
