"""The kinds of data file. Each lists its arrays' shapes and dtypes without loading them."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import dtype_of


class Format(ABC):
    """A file of arrays by key. One that holds a single, nameless array has the key ''."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def list_keys(self) -> Collection[str]:
        return ("",)

    @abstractmethod
    def describe(self, key: str) -> tuple[Shape, DType]: ...

    @abstractmethod
    def read(self, key: str) -> Array: ...


class Npy(Format):
    def describe(self, key: str) -> tuple[Shape, DType]:
        with self.path.open("rb") as file:
            return _npy_header(file, self.path.stat().st_size)

    def read(self, key: str) -> Array:
        with self.path.open("rb") as file:
            return npy.read_array(file, allow_pickle=False)


class Npz(Format):
    @cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        with zipfile.ZipFile(self.path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        return {member.filename.removesuffix(".npy"): member for member in members}

    def list_keys(self) -> Collection[str]:
        return self._members

    def describe(self, key: str) -> tuple[Shape, DType]:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
            return _npy_header(file, self._members[key].file_size)

    def read(self, key: str) -> Array:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)


def _npy_header(file: IO[bytes], size: int) -> tuple[Shape, DType]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, stored = read_header(file)
    dtype = dtype_of(stored)
    wanted = int(np.prod(shape, dtype=object)) * dtype.itemsize
    if size - file.tell() < wanted:
        raise SpecError(f"it is cut off: {size - file.tell():,} of its {wanted:,} bytes of data are there")
    return shape, dtype


class Safetensors(Format):
    @cached_property
    def _header(self) -> dict[str, tuple[Shape, str]]:
        with safe_open(self.path, framework="numpy") as file:
            entries = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: (tuple(entry.get_shape()), entry.get_dtype()) for key, entry in entries.items()}

    def list_keys(self) -> Collection[str]:
        return self._header

    def describe(self, key: str) -> tuple[Shape, DType]:
        shape, dtype = self._header[key]
        if dtype.lower() not in list(DType):
            raise SpecError(f"'{key}' has the dtype {dtype}, which is not supported")
        return shape, DType(dtype)

    def read(self, key: str) -> Array:
        with safe_open(self.path, framework="numpy") as file:
            return np.asarray(file.get_tensor(key))


class Picture(Format):
    """An image as a viewer shows it, in 8-bit RGB. Transparency is dropped."""

    @cached_property
    def _pixels(self) -> Array:
        from PIL import Image, ImageOps  # Slow to import, and seldom needed.

        with Image.open(self.path, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode == "F":
                raise SpecError("its pixels are floats, with no agreed scale; save them as .npy")
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey to 255 rather than scale it.
                image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
            return np.asarray(image.convert("RGBA").convert("RGB"))

    def describe(self, key: str) -> tuple[Shape, DType]:
        return self._pixels.shape, DType.U8

    def read(self, key: str) -> Array:
        return self._pixels


_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
FORMATS: dict[str, type[Format]] = {
    ".npy": Npy,
    ".npz": Npz,
    ".safetensors": Safetensors,
    **dict.fromkeys(_PICTURES, Picture),
}
