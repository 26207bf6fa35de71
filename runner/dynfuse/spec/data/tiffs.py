"""TIFF images. Pillow reads those of 8 bits, and tifffile most of the deeper ones."""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.spec.data.images import ORIENTATION_TAG, TURNED, Picture, full_scale, rounded, too_many


class Tiff(Picture):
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
            raise too_many(count, "pages")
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

    @cached_property
    def _plain_size(self) -> None:
        """Pillow cannot open every TIFF."""

    @property
    def _white(self) -> float:
        """Pillow stretches fewer than 8 bits to 8, whereas 12 bits stay as they are."""
        page = self._page
        return 2 ** max(int(page.bitspersample), 8) - 1 if page.dtype.kind in "ub" else full_scale(page.dtype)

    def _decode(self) -> Array:
        import tifffile

        page = self._page
        if page.dtype in (np.uint8, np.bool_):
            return super()._decode()
        if not self._is_plain:
            raise SpecError(
                f"it has {page.bitspersample}-bit {page.photometric.name} samples; save it as RGB"
            )
        if self._is_common_lzw():
            return self._decode_16_bits("RGBA"[: page.samplesperpixel], "=")
        self._require_codecs()
        samples = np.atleast_3d(tifffile.imread(self.path, key=0))
        if page.axes.startswith("S"):
            samples = np.moveaxis(samples, 0, -1)
        if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            opacity = np.where(samples[..., -1:] > 0, samples[..., -1:] / self._white, 1)
            samples[..., :-1] = rounded(samples[..., :-1] / opacity, samples.dtype)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            if samples.dtype.kind != "u":
                raise SpecError(
                    f"its zero is white, but {samples.dtype} has no black; save it with zero as black"
                )
            samples[..., 0] = self._white - samples[..., 0]
        return _upright(samples, page.tags.valueof(ORIENTATION_TAG, 1))

    def _is_common_lzw(self) -> bool:
        """As OpenCV and photo editors save 16 bits. Pillow reads these, so they need no extra."""
        from PIL import Image
        from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

        page = self._page
        channels = [
            (PHOTOMETRIC.MINISBLACK, 1, ()),
            (PHOTOMETRIC.RGB, 3, ()),
            (PHOTOMETRIC.RGB, 4, ()),
            (PHOTOMETRIC.RGB, 4, (EXTRASAMPLE.UNASSALPHA,)),
        ]
        return bool(
            (page.compression, page.bitspersample, page.dtype) == (COMPRESSION.LZW, 16, np.uint16)
            and not page.parent.is_bigtiff
            and page.planarconfig == PLANARCONFIG.CONTIG
            and (page.photometric, page.samplesperpixel, page.extrasamples) in channels
            and page.imagewidth * page.imagelength <= (Image.MAX_IMAGE_PIXELS or np.inf)
        )

    def _require_codecs(self) -> None:
        """tifffile has a few codecs of its own, and takes the rest from imagecodecs."""
        from tifffile import COMPRESSION, PREDICTOR

        page = self._page
        compression, predictor = COMPRESSION(page.compression), PREDICTOR(page.predictor)
        if compression.name not in ("NONE", "DEFLATE", "ADOBE_DEFLATE", "LZMA", "PACKBITS"):
            encoding = f"{compression.name} compression"
        elif predictor > PREDICTOR.HORIZONTAL or (
            predictor is PREDICTOR.HORIZONTAL and page.dtype.kind == "f"
        ):
            encoding = f"the {predictor.name} predictor"
        elif page.bitspersample != 8 * page.dtype.itemsize:
            encoding = "packed bits"
        else:
            return
        if find_spec("imagecodecs") is None:
            raise SpecError(
                f"its {page.bitspersample}-bit samples with {encoding} need the tiff extra:"
                " pip install 'dynfuse[tiff]'"
            )


def _upright(samples: Array, orientation: int) -> Array:
    if orientation in TURNED:
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
