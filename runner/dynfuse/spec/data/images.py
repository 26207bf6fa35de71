"""Images, upright and as RGB or RGBA. Samples of 16 bits keep their values."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.formats import Format, Wanted

_PNG_BIT_DEPTH_OFFSET = 24
_PNG_GREY_WITH_ALPHA = 4
#: The first chunk's name, and the width, height and bit depth.
_PNG_HEADER = struct.Struct(">12x4sIIB")
_PNG_END = b"IEND\xaeB`\x82"
#: The chunks that may turn it, or make it an animation.
_PNG_EXTRAS = (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp", b"exif\0", b"acTL")
_JPEG_END = b"\xff\xd9"
ORIENTATION_TAG = 274
#: The orientations in which rows and columns change places.
TURNED = (5, 6, 7, 8)


class Picture(Format):
    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        return (*self._samples.shape[:2], 4 if wanted.alpha else 3), dtype_of(self._samples.dtype)

    def peek(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        if self._plain_size is None:
            return self.describe(key, wanted)
        return (*self._plain_size, 4 if wanted.alpha else 3), DType.U8

    def units(self, wanted: Wanted) -> str:
        return f"samples of {self.peek('', wanted)[1]}"

    @cached_property
    def _plain_size(self) -> tuple[int, int] | None:
        """The upright height and width, if the header gives them, for 8 bits and with no sign of damage."""
        with self._opened() as image:
            if image.format not in ("JPEG", "MPO", "WEBP"):
                return None
            is_turned = image.getexif().get(ORIENTATION_TAG) in TURNED
            if image.format in ("JPEG", "MPO"):
                image.fp.seek(-len(_JPEG_END), os.SEEK_END)
                if image.fp.read() != _JPEG_END:
                    return None
            return (image.width, image.height) if is_turned else (image.height, image.width)

    def read(self, key: str, wanted: Wanted) -> Array:
        colours, alpha = _split_alpha(self._samples)
        if wanted.alpha:
            return np.dstack(
                [colours, np.full_like(colours[..., 0], self._white) if alpha is None else alpha]
            )
        if alpha is None:
            return colours
        return rounded(colours * (opacity := alpha / self._white) + self._white * (1 - opacity), alpha.dtype)

    @cached_property
    def _samples(self) -> Array:
        """Upright. The channels are grey or RGB, and then alpha if there is any."""
        return np.atleast_3d(self._decode())

    @property
    def _white(self) -> float:
        """Also the alpha of what is opaque."""
        return full_scale(self._samples.dtype)

    def _decode(self) -> Array:
        from PIL import ImageOps

        with self._opened() as stored:
            image = ImageOps.exif_transpose(stored)
            return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))

    def _unconverted(self, raw_mode: str | None = None) -> Array:
        """Upright. `raw_mode` tells Pillow how the pixels are packed, in place of the file's header."""
        from PIL import ImageOps

        with self._opened() as stored:
            if raw_mode:
                (tile,) = stored.tile
                arguments = raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
                stored.tile = [tile._replace(args=arguments)]
            return np.asarray(ImageOps.exif_transpose(stored))

    def _decode_16_bits(self, mode: str, byte_order: str) -> Array:
        """Pillow keeps one byte of each sample of a colour image, so it is asked for each in turn."""
        if mode not in ("RGB", "RGBA"):
            return self._unconverted().astype(np.uint16)
        first, second = self._unconverted(f"{mode};16B"), self._unconverted(f"{mode};16L")
        return np.stack([first, second], axis=-1).view(f"{byte_order}u2")[..., 0].astype(np.uint16)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from PIL import Image  # Slow to import, and seldom needed.

        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with self.path.open("rb") as file:
            image = Image.open(file, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"])
            # A phone's JPEG holds previews and depth maps after the photo, and a TIFF thumbnails.
            if image.format not in ("MPO", "TIFF") and (frames := getattr(image, "n_frames", 1)) > 1:
                raise too_many(frames, "frames")
            yield image


class Png(Picture):
    @cached_property
    def _plain_size(self) -> tuple[int, int] | None:
        """Pillow would decode the image, to look for EXIF data behind it."""
        content = self.path.read_bytes()
        if not content.endswith(_PNG_END) or any(extra in content for extra in _PNG_EXTRAS):
            return None
        chunk, width, height, bits = _PNG_HEADER.unpack_from(content)
        return (height, width) if chunk == b"IHDR" and bits <= 8 else None

    def _decode(self) -> Array:
        bits, colour_type = np.fromfile(self.path, np.uint8, 2, offset=_PNG_BIT_DEPTH_OFFSET).tolist()
        with self._opened() as image:
            mode, transparent = image.mode, image.info.get("transparency")
            if bits != 8:
                image.verify()
        # Pillow cuts 16 bits to 8, and misses the transparent level of grey in fewer than 8.
        if bits == 8 or mode == "P":
            return super()._decode()
        if colour_type == _PNG_GREY_WITH_ALPHA:
            return self._unconverted("RGBA").view(">u2").astype(np.uint16)
        if bits == 16:
            samples = np.atleast_3d(self._decode_16_bits(mode, ">"))
        else:
            samples = np.atleast_3d(self._unconverted() * np.uint8(255 if bits == 1 else 1))
        if transparent is None:
            return samples
        white, largest = np.iinfo(samples.dtype).max, 2**bits - 1
        is_opaque = (samples != np.bitwise_and(transparent, largest) * (white // largest)).any(axis=-1)
        return np.dstack([samples, is_opaque * samples.dtype.type(white)])


class Netpbm(Picture):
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


def too_many(count: int, parts: str) -> SpecError:
    return SpecError(f"it has {count} {parts}; save the one that you want alone, or all of them as .npy")


def _split_alpha(samples: Array) -> tuple[Array, Array | None]:
    """RGB, and the alpha channel if there is one."""
    channels = samples.shape[-1]
    colours = samples[..., :3] if channels >= 3 else samples[..., :1].repeat(3, axis=-1)
    return colours, samples[..., -1:] if channels in (2, 4) else None


def full_scale(dtype: np.dtype[Any]) -> float:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    return (values if dtype.kind == "f" else np.rint(values).clip(max=full_scale(dtype))).astype(dtype)
