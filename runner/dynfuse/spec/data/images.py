"""Images, upright and as RGB or RGBA. Pillow reads 8 bits; other libraries keep the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.formats import Format, Wanted

_ORIENTATION_TAG = 274
_PNG_BIT_DEPTH_OFFSET = 24


class Picture(Format):
    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        return (*self._samples.shape[:2], 4 if wanted.alpha else 3), dtype_of(self._samples.dtype)

    def read(self, key: str, wanted: Wanted) -> Array:
        colours, alpha = _split_alpha(self._samples)
        if wanted.alpha:
            return np.dstack(
                [colours, np.full_like(colours[..., 0], self._white) if alpha is None else alpha]
            )
        if alpha is None:
            return colours
        return _rounded(colours * (opacity := alpha / self._white) + self._white * (1 - opacity), alpha.dtype)

    @cached_property
    def _samples(self) -> Array:
        """Upright. The channels are grey or RGB, and then alpha if there is any."""
        return np.atleast_3d(self._decode())

    @property
    def _white(self) -> float:
        """Also the alpha of what is opaque."""
        return _full_scale(self._samples.dtype)

    def _decode(self) -> Array:
        from PIL import ImageOps

        with self._opened() as stored:
            image = ImageOps.exif_transpose(stored)
            return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from PIL import Image  # Slow to import, and seldom needed.

        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with self.path.open("rb") as file:
            image = Image.open(file, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"])
            # A phone's JPEG holds previews and depth maps after the photo, and a TIFF thumbnails.
            if image.format not in ("MPO", "TIFF") and (frames := getattr(image, "n_frames", 1)) > 1:
                raise _several(frames, "frames")
            yield image


class _Png(Picture):
    def _decode(self) -> Array:
        content = self.path.read_bytes()
        with self._opened() as image:
            # Pillow cuts 16 bits to 8, and misses the transparent level of grey in 2 or 4 bits.
            if content[_PNG_BIT_DEPTH_OFFSET] == 8:
                return super()._decode()
            orientation = image.getexif().get(_ORIENTATION_TAG, 1)
        import imagecodecs

        return _upright(imagecodecs.png_decode(content), orientation)


class _Netpbm(Picture):
    def _decode(self) -> Array:
        with self._opened() as image:
            if image.mode == "F":
                return np.asarray(image)
            decoder, _, offset, arguments = image.tile[0]
            is_deep = image.mode.startswith("I") or (
                image.mode == "RGB" and decoder != "raw" and arguments[-1] > 0xFF
            )
            shape = (image.height, image.width, len(image.getbands()))
        if not is_deep:
            return super()._decode()
        # Pillow would stretch the samples, so that the file's largest possible value is white.
        content = self.path.read_bytes()[offset:]
        if decoder == "ppm_plain":
            return np.array(content.split()).astype(np.uint16).reshape(shape)
        return np.frombuffer(content, ">u2", np.prod(shape)).reshape(shape)


class _Tiff(Picture):
    def __init__(self, path: Path) -> None:
        from tifffile import PHOTOMETRIC, TiffFile

        super().__init__(path)
        with TiffFile(path) as file:
            self._page: Any = file.pages.first
            others = [each.aspage() for each in file.pages[1:]]
            count = self._page.imagedepth + sum(not (each.is_reduced or each.is_mask) for each in others)
            # ImageJ lists only the first page of a large stack.
            count = max(count, file.series[0].size // self._page.size)
        if count > 1:
            raise _several(count, "pages")
        if any(each.is_mask for each in others):
            raise SpecError("its transparency is a page of its own; save it with an alpha channel instead")
        page: Any = self._page
        is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        self._is_plain = is_grey or page.photometric == PHOTOMETRIC.RGB
        extras = page.extrasamples
        if not all(extras) or extras[1:] or (is_grey and page.samplesperpixel > 1 + len(extras)):
            raise SpecError(
                f"it has {page.samplesperpixel} channels, not all of them colours or alpha; save them as .npy"
            )

    @property
    def _white(self) -> float:
        """Pillow stretches fewer than 8 bits to 8, whereas 12 bits stay as they are."""
        page = self._page
        return (
            2 ** max(int(page.bitspersample), 8) - 1 if page.dtype.kind in "ub" else _full_scale(page.dtype)
        )

    def _decode(self) -> Array:
        import tifffile

        page = self._page
        if page.dtype in (np.uint8, np.bool_):
            return super()._decode()
        if not self._is_plain:
            raise SpecError(
                f"it has {page.bitspersample}-bit {page.photometric.name} samples; save it as RGB"
            )
        samples = np.atleast_3d(tifffile.imread(self.path, key=0))
        if page.axes.startswith("S"):
            samples = np.moveaxis(samples, 0, -1)
        if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            opacity = np.where(samples[..., -1:] > 0, samples[..., -1:] / self._white, 1)
            samples[..., :-1] = _rounded(samples[..., :-1] / opacity, samples.dtype)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            if samples.dtype.kind != "u":
                raise SpecError(
                    f"its zero is white, but {samples.dtype} has no black; save it with zero as black"
                )
            samples[..., 0] = self._white - samples[..., 0]
        return _upright(samples, page.tags.valueof(_ORIENTATION_TAG, 1))


def open_picture(path: Path) -> Picture:
    """By its content, since downloaded images often have the wrong suffix."""
    with path.open("rb") as file:
        start = file.read(2)
    if start in (b"II", b"MM"):
        return _Tiff(path)
    return _Png(path) if start == b"\x89P" else _Netpbm(path) if start[:1] == b"P" else Picture(path)


def _several(count: int, parts: str) -> SpecError:
    return SpecError(f"it has {count} {parts}; save the one that you want alone, or all of them as .npy")


def _upright(samples: Array, orientation: int) -> Array:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _split_alpha(samples: Array) -> tuple[Array, Array | None]:
    """RGB, and the alpha channel if there is one."""
    channels = samples.shape[-1]
    colours = samples[..., :3] if channels >= 3 else samples[..., :1].repeat(3, axis=-1)
    return colours, samples[..., -1:] if channels in (2, 4) else None


def _full_scale(dtype: np.dtype[Any]) -> float:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def _rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    return (values if dtype.kind == "f" else np.rint(values).clip(max=_full_scale(dtype))).astype(dtype)
