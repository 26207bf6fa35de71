"""Tensors as PNG files."""

import io

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, Shape

_CHANNELS = (1, 3, 4)
_FRAME_MILLISECONDS = 40
#: libpng refuses more.
_LONGEST_SIDE = 1_000_000


def picture_shape(shape: Shape) -> Shape:
    """`[height, width, channels]`, for a tensor of one picture."""
    sizes = list(shape)
    if len(sizes) < 3 or sizes[-1] not in _CHANNELS:
        sizes.append(1)
    if len(sizes) < 3 or set(sizes[:-3]) - {1}:
        raise SpecError(
            f"an image is [height, width], or [height, width, channels] with 1, 3 or 4 channels,"
            f" but this is {list(shape)}"
        )
    if not all(0 < size <= _LONGEST_SIDE for size in sizes):
        raise SpecError(f"an image's sides are 1 to {_LONGEST_SIDE:,} pixels, but this is {list(shape)}")
    return tuple(sizes[-3:])


def encode_png(frames: Array) -> bytes:
    """Of `[frames, height, width, channels]`. More than one frame make an animation."""
    from PIL import Image, PngImagePlugin  # Slow to import, and seldom needed.

    first, *others = (
        Image.fromarray(each[..., 0] if each.shape[-1] == 1 else each) for each in _levels(frames)
    )
    # Pillow would merge equal frames that are disposed of alike, and then a frame would not be a step.
    disposals = [PngImagePlugin.Disposal.OP_NONE, PngImagePlugin.Disposal.OP_PREVIOUS] * len(frames)
    file = io.BytesIO()
    first.save(
        file, "PNG", save_all=True, append_images=others, duration=_FRAME_MILLISECONDS, disposal=disposals
    )
    return file.getvalue()


def _levels(frames: Array) -> Array:
    """Integers from 0 to 255 and floats from 0 to 1 keep their meaning. Any others are stretched to fit."""
    if frames.dtype == np.uint8:
        return frames
    # One frame at a time, since f64 would multiply an animation's memory.
    finite = (each[np.isfinite(each)] for each in (frame.astype(np.float64) for frame in frames))
    extremes = [float(bound) for each in finite if each.size for bound in (each.min(), each.max())]
    black, white = 0.0, 255.0 if frames.dtype.kind in "iu" else 1.0
    if extremes and (min(extremes) < black or max(extremes) > white):
        black, white = min(extremes), max(extremes)
    levels = np.empty(frames.shape, np.uint8)
    for position, frame in enumerate(frames):
        # Halves, since the distance between two f64 values may be too large for one.
        share = (frame.astype(np.float64) / 2 - black / 2) / ((white / 2 - black / 2) or 1)
        levels[position] = np.rint(np.nan_to_num(share.clip(0, 1)) * 255)
    return levels
