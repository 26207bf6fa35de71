"""Images, upright and as RGB or RGBA. Samples of 16 bits keep their values."""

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
