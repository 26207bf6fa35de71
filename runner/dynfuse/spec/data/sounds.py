"""WAV files, as [frames, channels]."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.formats import Format

#: Other encodings of integers, such as μ-law, decode to 16 bits.
_BITS = {"PCM_U8": 8, "PCM_24": 24, "PCM_32": 32}
#: A program that writes to a pipe cannot know the length, and claims at least this.
_UNKNOWN_LENGTH = 0x7FFF0000


class Wav(Format):
    @cached_property
    def _header(self) -> Any:
        import soundfile

        header = soundfile.info(self.path)
        # libsndfile reads what there is of a file that is cut off, and says so only in its log.
        cut = re.search(r"^data : (\d+) \(should be (\d+)\)", header.extra_info, re.MULTILINE)
        if cut and (there := int(cut[2])) < (wanted := int(cut[1])) < _UNKNOWN_LENGTH:
            raise SpecError(f"it is cut off: {there:,} of its {wanted:,} bytes of data are there")
        return header

    def describe(self, key: str) -> tuple[Shape, DType]:
        header = self._header
        return (header.frames, header.channels), DType.F64 if header.subtype == "DOUBLE" else DType.F32

    def read(self, key: str, dtype: DType | None = None) -> Array:
        """Integer samples are scaled to [-1, 1), unless `dtype` asks for the integers themselves."""
        import soundfile

        encoding = self._header.subtype
        dtype = dtype or self.describe(key)[1]
        samples: Array
        if dtype.is_float or encoding in ("FLOAT", "DOUBLE"):
            width = "float64" if dtype is DType.F64 or encoding == "DOUBLE" else "float32"
            samples, _ = soundfile.read(self.path, dtype=width, always_2d=True)
            return samples
        samples, _ = soundfile.read(self.path, dtype="int32", always_2d=True)
        silence = np.int32(128 if encoding == "PCM_U8" else 0)
        return (samples >> (32 - _BITS.get(encoding, 16))) + silence
