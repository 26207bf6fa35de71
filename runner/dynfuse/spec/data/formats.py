"""Files of arrays. Each kind lists its arrays' shapes and dtypes without loading them."""

import json
import os
import struct
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from dynfuse.errors import SpecError
from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import convert, dtype_of
from dynfuse.spec.data.quantized.packing import Packing, Part
from dynfuse.spec.data.rows import Rows
from dynfuse.spec.language.sections import Columns

if TYPE_CHECKING:
    from dynfuse.spec.data.files import TokenizerFile

_CHUNK_ELEMENTS = 1 << 16
_E4M3 = "F8_E4M3"
_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Wanted:
    """What a tensor asks of a file that can be read in several ways."""

    dtype: DType | None = None
    #: Of a sound, in frames a second.
    rate: int | None = None
    #: Whether an image is to keep its transparency, as a fourth channel.
    alpha: bool = False
    #: Of a table.
    columns: Columns | None = None
    #: Of a text: what makes its tokens, and how many of them are a row.
    tokenizer: "TokenizerFile | None" = None
    window: int | None = None


AS_STORED = Wanted()


class Format(ABC):
    """A file of arrays by key. One that holds a single, nameless array has the key ''."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def keys(self) -> Collection[str]:
        return ("",)

    @abstractmethod
    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]: ...

    @abstractmethod
    def read(self, key: str, wanted: Wanted) -> Array:
        """The caller converts the array, if it does not come in the wanted dtype."""

    def peek(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        """As `describe`, for one of many files. It may miss damage that only decoding shows."""
        return self.describe(key, wanted)

    def units(self, wanted: Wanted) -> str:
        """What the files of a data set must share, for their numbers to mean the same."""
        return ""

    def rows(self, key: str) -> Rows | None:
        """None if the array can only be read whole."""
        return None

    def packing(self, key: str) -> Packing | None:
        """None unless the array is quantised."""
        return None

    def read_part(self, key: str, part: Part) -> Array:
        """One of the parts of its `packing`."""
        raise NotImplementedError


class Npy(Format):
    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        with self.path.open("rb") as file:
            return _npy_header(file, self.path.stat().st_size)

    def rows(self, key: str) -> Rows | None:
        with self.path.open("rb") as file:
            return _npy_rows(self.path, file)

    def read(self, key: str, wanted: Wanted) -> Array:
        with self.path.open("rb") as file:
            return npy.read_array(file, allow_pickle=False)


class Npz(Format):
    @cached_property
    def keys(self) -> dict[str, zipfile.ZipInfo]:
        with zipfile.ZipFile(self.path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        return {member.filename.removesuffix(".npy"): member for member in members}

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
            return _npy_header(file, self.keys[key].file_size)

    def rows(self, key: str) -> Rows | None:
        with zipfile.ZipFile(self.path) as archive:
            member = archive.getinfo(f"{key}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        with self.path.open("rb") as file:
            # The member's header ends with the lengths of two fields, which lie between it and the data.
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size))), os.SEEK_CUR)
            return _npy_rows(self.path, file)

    def read(self, key: str, wanted: Wanted) -> Array:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)


def _npy_fields(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read_header(file)


def _npy_rows(path: Path, file: IO[bytes]) -> Rows | None:
    shape, is_column_major, stored = _npy_fields(file)
    return None if is_column_major else Rows(path, file.tell(), shape, stored)


def _npy_header(file: IO[bytes], size: int) -> tuple[Shape, DType]:
    shape, _, stored = _npy_fields(file)
    dtype = dtype_of(stored)
    wanted = int(np.prod(shape, dtype=object)) * dtype.itemsize
    if size - file.tell() < wanted:
        raise SpecError(f"it is cut off: {size - file.tell():,} of its {wanted:,} bytes of data are there")
    return shape, dtype


class Safetensors(Format):
    @cached_property
    def keys(self) -> dict[str, tuple[Shape, str]]:
        with safe_open(self.path, framework="numpy") as file:
            entries = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: (tuple(entry.get_shape()), entry.get_dtype()) for key, entry in entries.items()}

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        shape, dtype = self.keys[key]
        if dtype != _E4M3 and dtype.lower() not in list(DType):
            raise SpecError(f"'{key}' has the dtype {dtype}, which is not supported")
        return shape, _dtype_of_entry(dtype)

    def read(self, key: str, wanted: Wanted) -> Array:
        """Floats are converted a chunk at a time, which the library can't do, so no weight is held twice."""
        with self.path.open("rb") as file:
            shape, stored = _seek_entry(file, key)
            dtype = wanted.dtype if wanted.dtype and wanted.dtype.is_float and stored.is_float else stored
            array = np.empty(shape, dtype.numpy)
            for start in range(0, array.size, _CHUNK_ELEMENTS):
                part = array.reshape(-1)[start : start + _CHUNK_ELEMENTS]
                chunk = np.frombuffer(file.read(part.size * stored.itemsize), stored.numpy, part.size)
                part[:] = convert(chunk, dtype)
        if self.keys[key][1] == _E4M3 and wanted.dtype and wanted.dtype.is_float:
            return array.view(CodeFormat.E4M3.numpy).astype(np.float32)
        return array

    def rows(self, key: str) -> Rows | None:
        if self.keys[key][1] == _E4M3:
            return None
        with self.path.open("rb") as file:
            shape, stored = _seek_entry(file, key)
            return Rows(self.path, file.tell(), shape, stored.numpy)


def _seek_entry(file: IO[bytes], key: str) -> tuple[Shape, DType]:
    entry = _parsed_header(file.read(int.from_bytes(file.read(8), "little")))[key]
    file.seek(entry["data_offsets"][0], os.SEEK_CUR)
    return tuple(entry["shape"]), _dtype_of_entry(entry["dtype"])


def _dtype_of_entry(name: str) -> DType:
    """8-bit floats are codes, as `dequantize` reads them, unless a tensor asks for floats."""
    return DType.U8 if name == _E4M3 else DType(name.lower())


@lru_cache(maxsize=8)
def _parsed_header(header: bytes) -> Any:
    return json.loads(header)
