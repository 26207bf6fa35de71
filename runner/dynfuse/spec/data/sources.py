"""The sources of a tensor's elements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np

from dynfuse.errors import Location, SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.spec.data import random
from dynfuse.spec.data.conversion import convert, dtype_of, is_all_finite, read_numbers, round_numbers
from dynfuse.spec.data.examples import ArrayExamples, Examples, ExplainedExamples
from dynfuse.spec.data.file_examples import FileExamples, survey
from dynfuse.spec.data.file_sets import FileSet, is_glob_or_folder
from dynfuse.spec.data.files import HUB_SCHEME, DataFile, Files, TokenizerFile
from dynfuse.spec.data.formats import AS_STORED, Wanted
from dynfuse.spec.data.numbered_entries import NumberedEntries
from dynfuse.spec.data.quantized.packing import Packing, Part
from dynfuse.spec.data.rows import changed
from dynfuse.spec.language.constant_expressions import show
from dynfuse.spec.language.sections import Data
from dynfuse.spec.yaml.nodes import YamlNode


@dataclass(frozen=True)
class Source(ABC):
    """Equal sources give equal elements."""

    location: Location | None = field(default=None, kw_only=True, compare=False)
    #: None if it fills any shape. A subclass that is given these two declares them again, without a default.
    shape: Shape | None = field(default=None, init=False, compare=False)
    #: For a tensor that declares none.
    dtype: DType = field(default=DType.F32, init=False, compare=False)

    def check(self, tensor: Tensor) -> None:
        """Refuse what is sure not to fit, without loading anything large."""
        if self.shape != tensor.shape:
            raise SpecError(f"its shape is {list(tensor.shape)}, but its data's is {list(self.shape or ())}")

    def as_declared(self, data: Data | None, last_extent: object) -> "Source":
        """A file follows the `rate` and `columns` of its tensor's own data, and the channels of its shape."""
        return self

    def stamp(self) -> Hashable:
        """Changes if the elements may have."""
        return None

    @property
    def storage(self) -> DataFile | FileSet | None:
        """The files that hold its elements."""
        return None

    @property
    def packing(self) -> Packing | None:
        """None unless its elements are quantised."""
        return None

    @property
    def varying_axes(self) -> tuple[int, ...]:
        """Those along which its examples differ. `shape` then has the first example's sizes."""
        return ()

    @property
    def difference(self) -> str:
        """Names two of its examples that differ in shape, if there are any."""
        return ""

    def examples(self, tensor: Tensor) -> Examples:
        """The data set that lies along the tensor's first axis."""
        with self._explained(tensor):
            return ExplainedExamples(self._examples(tensor), partial(self._explained, tensor))

    def _examples(self, tensor: Tensor) -> Examples:
        return ArrayExamples(self._load(tensor), tensor.dtype)

    def load(self, tensor: Tensor) -> Array:
        """The elements in the tensor's dtype and row-major order. They may be shared: do not write."""
        with self._explained(tensor):
            return self._load(tensor)

    @contextmanager
    def _explained(self, tensor: Tensor) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            raise SpecError(f"tensor '{tensor.name}': {error.cause}", self.location) from error.__cause__
        except MemoryError:
            cause = f"tensor '{tensor.name}' is too large for this computer's memory: {tensor.nbytes:,} bytes"
            raise SpecError(cause, self.location) from None

    @abstractmethod
    def _load(self, tensor: Tensor) -> Array: ...


@dataclass(frozen=True)
class Promised(Source):
    """An array that the caller passes with each run."""

    shape: Shape = field()
    dtype: DType = field()

    def _load(self, tensor: Tensor) -> Array:
        raise SpecError("it has no data, so it must be bound")


@dataclass(frozen=True)
class Held(Source):
    """An array in memory."""

    array: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.array is self.array

    @property  # type: ignore[misc]
    def shape(self) -> Shape:
        return self.array.shape

    @property  # type: ignore[misc]
    def dtype(self) -> DType:
        return dtype_of(self.array.dtype)

    def _load(self, tensor: Tensor) -> Array:
        return convert(self.array, tensor.dtype)

    def _examples(self, tensor: Tensor) -> Examples:
        return ArrayExamples(self.array, tensor.dtype)


@dataclass(frozen=True)
class Values(Source):
    """Numbers written in the spec. A flat list may fill any shape of its size."""

    shape: Shape = field()
    numbers: tuple[float, ...]

    def check(self, tensor: Tensor) -> None:
        if len(self.shape) > 1 or len(self.numbers) != tensor.size:
            super().check(tensor)
        self._load(tensor)

    def _load(self, tensor: Tensor) -> Array:
        return round_numbers(np.array(self.numbers, dtype=object), tensor.dtype).reshape(tensor.shape)


@dataclass(frozen=True)
class Fill(Source):
    number: float

    def check(self, tensor: Tensor) -> None:
        self._element(tensor.dtype)

    def _element(self, dtype: DType) -> Array:
        return round_numbers(np.array(self.number, dtype=object), dtype)

    def _load(self, tensor: Tensor) -> Array:
        return np.full(tensor.shape, self._element(tensor.dtype))


@dataclass(frozen=True)
class Random(Source):
    data: Data
    seed: int

    def check(self, tensor: Tensor) -> None:
        if self.data.random == "uniform":
            random.check_uniform(*self._range(tensor.dtype), tensor.dtype)
        elif tensor.dtype is DType.BOOL:
            raise SpecError("random bool data must be uniform, not normal")

    def _range(self, dtype: DType) -> tuple[float, float]:
        usual_high = 2 if dtype is DType.BOOL else 1
        return self.data.low or 0, usual_high if self.data.high is None else self.data.high

    def _load(self, tensor: Tensor) -> Array:
        if self.data.random == "uniform":
            return random.uniform(tensor, self.seed, *self._range(tensor.dtype))
        std = 1 if self.data.std is None else self.data.std
        return random.normal(tensor, self.seed, self.data.mean or 0, std)


@dataclass(frozen=True)
class Stored(Source):
    """An entry of a file. It is described late, since a table may make no sense without its `columns`."""

    file: DataFile
    key: str
    wanted: Wanted = AS_STORED

    @cached_property
    def _described(self) -> tuple[Shape, DType]:
        return self.file.describe(self.key, self.wanted)

    @property  # type: ignore[misc]
    def shape(self) -> Shape:
        return self._described[0]

    @property  # type: ignore[misc]
    def dtype(self) -> DType:
        return self._described[1]

    @property
    def storage(self) -> DataFile:
        return self.file

    @property
    def packing(self) -> Packing | None:
        return self.file.packing(self.key)

    def check(self, tensor: Tensor) -> None:
        if self.shape != tensor.shape:
            raise SpecError(
                f"its shape is {list(tensor.shape)}, but '{self.file.name}' holds {list(self.shape)}"
            )

    def as_declared(self, data: Data | None, last_extent: object) -> "Stored":
        wanted = replace(_wanted(self.file.kind, data, last_extent), tokenizer=self.wanted.tokenizer)
        return self if wanted == self.wanted else replace(self, wanted=wanted)

    def stamp(self) -> Hashable:
        return self.file.stamp()

    def _load(self, tensor: Tensor) -> Array:
        array = self.file.read(self.key, replace(self.wanted, dtype=tensor.dtype))
        if array.shape != self.shape:
            raise SpecError(f"'{self.file.name}' has changed since the spec was compiled")
        return convert(array, tensor.dtype)

    def _examples(self, tensor: Tensor) -> Examples:
        rows = self.file.rows(self.key)
        if rows and rows.shape != self.shape:
            raise changed(self.file.name)
        return ArrayExamples(rows, tensor.dtype) if rows and rows.are_separate else super()._examples(tensor)


@dataclass(frozen=True)
class StoredPart(Source):
    """The codes of a file's quantised entry, or what widens them."""

    entry: Stored
    part: Part

    def stamp(self) -> Hashable:
        return self.entry.stamp()

    def _load(self, tensor: Tensor) -> Array:
        file = self.entry.file
        array = file.read_part(self.entry.key, self.part)
        if array.shape != tensor.shape:
            raise changed(file.name)
        array = convert(array, tensor.dtype)
        if tensor.dtype.is_float and not is_all_finite(array):
            raise SpecError(f"'{file.name}' is damaged: a scale or an offset is not finite")
        return array


@dataclass(frozen=True)
class Stacked(Source):
    """An entry of each of several files, along a new first axis."""

    files: FileSet
    key: str | None
    tensor: str
    wanted: Wanted = AS_STORED

    @property
    def _survey(self) -> FileExamples:
        reading = self.key, self.tensor, self.wanted
        if reading not in self.files.surveys:
            self.files.surveys[reading] = survey(self.files, *reading)
        return cast(FileExamples, self.files.surveys[reading])

    @property  # type: ignore[misc]
    def shape(self) -> Shape:
        return len(self.files), *self._survey.shape_of(0)

    @property  # type: ignore[misc]
    def dtype(self) -> DType:
        return self._survey.dtype

    @property
    def storage(self) -> FileSet:
        return self.files

    @property
    def varying_axes(self) -> tuple[int, ...]:
        return self._survey.varying_axes

    @property
    def difference(self) -> str:
        return self._survey.difference(np.arange(len(self.files)))

    def check(self, tensor: Tensor) -> None:
        if self.shape != tensor.shape:
            raise SpecError(
                f"its shape is {list(tensor.shape)}, but the files of '{self.files.name}' make it"
                f" {list(self.shape)}"
            )

    def as_declared(self, data: Data | None, last_extent: object) -> "Stacked":
        return replace(self, wanted=_wanted(self.files.kind, data, last_extent))

    def _load(self, tensor: Tensor) -> Array:
        return self._examples(tensor).take(np.arange(len(self.files)))

    def _examples(self, tensor: Tensor) -> Examples:
        return replace(self._survey, dtype=tensor.dtype)


def _wanted(kind: str, data: Data | None, last_extent: object) -> Wanted:
    return Wanted(
        rate=data.rate if data and kind == "sounds" else None,
        alpha=kind == "images" and last_extent == 4,
        columns=data.columns if data and kind == "tables" else None,
        window=data.window if data and kind == "texts" else None,
    )


@dataclass(frozen=True)
class Tokens(Source):
    """The token ids of texts, a row for each. `pad` fills the shorter rows."""

    shape: Shape = field()
    dtype: DType = field()
    file: TokenizerFile
    texts: str | list[str] = field(compare=False)
    rows: tuple[tuple[int, ...], ...]
    pad: float

    def check(self, tensor: Tensor) -> None:
        if self.shape != tensor.shape:
            raise SpecError(
                f"its shape is {list(tensor.shape)}, but its text's tokens are {list(self.shape)}"
            )
        self._load(tensor)

    def _load(self, tensor: Tensor) -> Array:
        dtype = tensor.dtype
        filled = [[*row, *[self.pad] * (self.shape[1] - len(row))] for row in self.rows]
        if dtype.is_float:
            convert(np.array([token for row in self.rows for token in row]), dtype)  # No id may be rounded.
        return round_numbers(np.array(filled, dtype=object), dtype)


def tokenized(texts: str | list[str], file: TokenizerFile, pad: float, location: Location) -> Tokens:
    rows = []
    for position, text in enumerate([texts] if isinstance(texts, str) else texts, start=1):
        subject = "the text" if isinstance(texts, str) else f"text {position} of the list"
        if not text:
            raise SpecError(f"{subject} is empty")
        if re.search("[\ud800-\udfff]", text):
            raise SpecError(f"{subject}, {show(text)}, is not valid UTF-8")
        if not (ids := file.tokenizer.encode(text)):
            raise SpecError(f"{subject}, {show(text)}, has no tokens in '{file.name}'")
        rows.append(tuple(ids))
    shape = len(rows), max(map(len, rows))
    return Tokens(shape, DType.I64, file, texts, tuple(rows), pad, location=location)


def stored(file: DataFile, key: str | None, tensor: str, location: Location | None = None) -> Stored:
    key = file.choose_key(key, tensor)
    holder = file.holder(key) if key in file.keys else NumberedEntries(file, key)
    return Stored(holder, key, location=location)


def with_tokenizer(source: Source, data: Data | None, node: YamlNode, files: Files) -> Source:
    """A text file is read by the tokenizer of its tensor's own data. Other sources leave it unopened."""
    if not (data and data.tokenizer and isinstance(source, Stored) and source.file.kind == "texts"):
        return source
    tokenizer = files.open_tokenizer(data.tokenizer, node.origin.folder)
    return replace(source, wanted=replace(source.wanted, tokenizer=tokenizer))


def named_source(name: str, tensor: str, files: Files) -> Stored | Stacked:
    """A file, a glob or a folder, relative to the working directory."""
    folder = Path.cwd()
    if not name.startswith(HUB_SCHEME) and is_glob_or_folder(name, folder / name):
        return Stacked(files.open_set(name, folder), None, tensor)
    return stored(files.open(name, folder), None, tensor)


def inline(values: object, location: Location) -> Held | Values:
    if isinstance(values, np.ndarray):
        return Held(values, location=location)
    numbers = read_numbers(values)
    return Values(numbers.shape, tuple(numbers.flat), location=location)


def open_source(data: Data, node: YamlNode, tensor: str, seed: int, files: Files, pad: float = 0) -> Source:
    if data.text is not None and data.tokenizer is not None:
        return tokenized(
            data.text, files.open_tokenizer(data.tokenizer, node.origin.folder), pad, node.location
        )
    if data.file is not None:
        if "*" in data.file and not (node.origin.folder / data.file).exists():
            raise SpecError(f"'file' takes one file; for a glob such as '{data.file}', use 'files'")
        file = files.open(data.file, node.origin.folder)
        _refuse_idle_keys(data, file.kind, file.name)
        source = stored(file, data.key, tensor, node.location)
        return with_tokenizer(source, data, node, files).as_declared(data, None)
    if data.files is not None:
        file_set = files.open_set(data.files, node.origin.folder)
        _refuse_idle_keys(data, file_set.kind, file_set.name_of(0))
        return Stacked(file_set, data.key, tensor, location=node.location).as_declared(data, None)
    if data.random is not None:
        return Random(data, seed, location=node.location)
    if data.fill is not None:
        return Fill(data.fill, location=node.location)
    return inline(data.values, node.location)


def _refuse_idle_keys(data: Data, kind: str, name: str) -> None:
    if data.rate and kind != "sounds":
        raise SpecError(f"'rate' is for sound files, and '{name}' is not one")
    if (data.tokenizer or data.window) and kind != "texts":
        key = "tokenizer" if data.tokenizer else "window"
        raise SpecError(f"'{key}' is for .txt files, and '{name}' is not one")
    if data.columns and kind != "tables":
        raise SpecError(f"'columns' is for .csv and .tsv files, and '{name}' is not one")
