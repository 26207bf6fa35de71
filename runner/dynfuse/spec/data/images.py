"""Images, upright and as RGB without transparency. Pillow reads 8 bits; other libraries keep the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.formats import Format

_ORIENTATION_TAG = 274
_PNG_BIT_DEPTH_OFFSET = 24


class Picture(Format):
    """Unless a subclass has deeper samples, the first frame in 8 bits."""

    _has_16_bits = False

    def describe(self, key: str) -> tuple[Shape, DType]:
        pixels = self.read(key)
        return pixels.shape, dtype_of(pixels.dtype)

    def read(self, key: str, dtype: DType | None = None) -> Array:
        if self._is_cut(dtype) or self._deep_pixels is None:
            return self._bytes
        return self._deep_pixels

    def warnings(self, key: str, dtype: DType) -> Iterator[str]:
        if self._is_cut(dtype):
            deep = self._deep_pixels
            advice = "save it as RGB" if deep is None else f"declare 'dtype: {dtype_of(deep.dtype)}'"
            yield f"its 16 bits are cut to 8; to keep them all, {advice}"
        if (frames := self._count_frames()) > 1:
            yield f"only the first of its {frames} frames is read; to read them all, save them as .npy"

    def _is_cut(self, dtype: DType | None) -> bool:
        """Specs that scale a photo from 0 to 255 must not get larger values unasked."""
        if not self._has_16_bits:
            return False
        if dtype is None or not dtype.is_integer or dtype.itemsize == 1 or self._deep_pixels is None:
            return True
        return (
            not dtype.lowest <= int(self._deep_pixels.min()) <= int(self._deep_pixels.max()) <= dtype.highest
        )

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from PIL import Image  # Slow to import, and seldom needed.

        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with self.path.open("rb") as file:
            yield Image.open(file, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"])

    def _count_frames(self) -> int:
        with self._opened() as image:
            # A phone's JPEG holds previews and depth maps after the photo.
            return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)

    @cached_property
    def _bytes(self) -> Array:
        from PIL import ImageOps

        with self._opened() as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey to 255 rather than scale it.
                return _as_rgb(_high_bytes(np.asarray(image)))
            return np.asarray(image.convert("RGBA").convert("RGB"))

    @cached_property
    def _deep_pixels(self) -> Array | None:
        stored = self._deep_samples()
        return stored and _as_rgb(_upright(*stored))

    def _deep_samples(self) -> tuple[Array, int] | None:
        """Grey or RGB samples that 8 bits don't hold, as they are stored, and their EXIF orientation."""
        return None


class _Png(Picture):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            self._has_16_bits = file.read(_PNG_BIT_DEPTH_OFFSET + 1)[_PNG_BIT_DEPTH_OFFSET] == 16

    def _deep_samples(self) -> tuple[Array, int] | None:
        if not self._has_16_bits:
            return None
        with self._opened() as image:
            orientation = image.getexif().get(_ORIENTATION_TAG, 1)
            if image.mode.startswith("I"):
                return np.asarray(image, np.uint16), orientation
        import imagecodecs

        return imagecodecs.png_decode(self.path.read_bytes()), orientation


class _Netpbm(Picture):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._opened() as image:
            self._decoder, _, self._offset, arguments = image.tile[0]
            self._is_float = image.mode == "F"
            self._has_16_bits = image.mode.startswith("I") or (
                image.mode == "RGB" and self._decoder != "raw" and arguments[-1] > 0xFF
            )

    def _deep_samples(self) -> tuple[Array, int] | None:
        with self._opened() as image:
            if self._is_float:
                return np.asarray(image), 1
            shape = (image.height, image.width, len(image.getbands()))
        if not self._has_16_bits:
            return None
        # Pillow would stretch the samples, so that the file's largest possible value is white.
        content = self.path.read_bytes()[self._offset :]
        if self._decoder == "ppm_plain":
            return np.array(content.split()).astype(np.uint16).reshape(shape), 1
        return np.frombuffer(content, ">u2", np.prod(shape)).reshape(shape), 1


class _Tiff(Picture):
    def __init__(self, path: Path) -> None:
        from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

        super().__init__(path)
        with TiffFile(path) as file:
            self._page: Any = file.pages.first
            # Thumbnails and masks are stored as pages too.
            others = (each.aspage() for each in file.pages[1:])
            count = self._page.imagedepth + sum(not (each.is_reduced or each.is_mask) for each in others)
        if count > 1:
            raise SpecError(f"it has {count} pages; save the one that you want alone, or all of them as .npy")
        page: Any = self._page
        extras = page.extrasamples
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if is_grey and page.samplesperpixel > (2 if any(extras) else 1):
            raise SpecError(f"it has {page.samplesperpixel} channels that are not colours; save them as .npy")
        self._has_16_bits = page.dtype.kind in "iu" and page.dtype.itemsize == 2
        self._is_plain = is_grey or page.photometric == PHOTOMETRIC.RGB
        self._is_premultiplied = not is_grey and EXTRASAMPLE.ASSOCALPHA in extras

    def _count_frames(self) -> int:
        return 1

    def _deep_samples(self) -> tuple[Array, int] | None:
        import tifffile

        page = self._page
        if not self._is_plain or page.dtype in (np.uint8, np.bool_):
            return None
        samples = tifffile.imread(self.path, key=0)
        if page.axes.startswith("S"):
            samples = np.moveaxis(samples, 0, -1)
        return samples, page.tags.valueof(_ORIENTATION_TAG, 1)

    @cached_property
    def _bytes(self) -> Array:
        """Pillow knows only some of the layouts of 16-bit samples."""
        if self._deep_pixels is None or self._is_premultiplied:
            return super()._bytes
        return _high_bytes(self._deep_pixels)


def open_picture(path: Path) -> Picture:
    """By its content, since downloaded images often have the wrong suffix."""
    with path.open("rb") as file:
        start = file.read(2)
    if start in (b"II", b"MM"):
        return _Tiff(path)
    return _Png(path) if start == b"\x89P" else _Netpbm(path) if start[:1] == b"P" else Picture(path)


def _upright(samples: Array, orientation: int) -> Array:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _as_rgb(samples: Array) -> Array:
    channels = np.atleast_3d(samples)
    return channels[..., :3] if channels.shape[-1] >= 3 else channels[..., :1].repeat(3, axis=-1)


def _high_bytes(samples: Array) -> Array:
    return (np.maximum(samples, 0) >> 8).astype(np.uint8)
