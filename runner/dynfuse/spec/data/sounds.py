"""WAV, FLAC, Ogg and MP3 files, as [frames, channels]."""

import io
from functools import cached_property
from pathlib import Path

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data import sound_damage
from dynfuse.spec.data.formats import Format, Wanted

_WAVS = ("WAV", "WAVEX", "RF64")
_COMPRESSED = ("FLAC", "OGG", "MP3")
#: Other encodings, such as μ-law and MP3, decode to 16 bits.
_BITS = {"PCM_U8": 8, "PCM_S8": 8, "PCM_24": 24, "PCM_32": 32}
#: What libsndfile gives as the number of frames if it finds none.
_UNKNOWN_FRAMES = 2**63 - 1


class Sound(Format):
    def __init__(self, path: Path) -> None:
        import soundfile

        super().__init__(path)
        self._header = header = soundfile.info(path)
        if header.format in _WAVS:
            if header.subtype.startswith("MPEG"):
                raise SpecError(f"it holds MP3 inside a WAV; {sound_damage.CONVERT_IT}")
            sound_damage.check_wav(path, header.frames)
        elif header.format not in _COMPRESSED:
            raise SpecError(f"its format is {header.format_info}; save it as WAV, FLAC, Ogg or MP3")

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        header = self._header
        return self._described(header.frames if header.format in _WAVS else len(self._decompressed), wanted)

    def peek(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        if self._header.format == "FLAC" and self._header.frames != _UNKNOWN_FRAMES:
            return self._described(self._header.frames, wanted)
        return self.describe(key, wanted)

    def units(self, wanted: Wanted) -> str:
        return f"{wanted.rate or self._header.samplerate} frames a second"

    def _described(self, frames: int, wanted: Wanted) -> tuple[Shape, DType]:
        header = self._header
        shape = (-(-frames * (wanted.rate or header.samplerate) // header.samplerate), header.channels)
        return shape, DType.F64 if header.subtype == "DOUBLE" else DType.F32

    def read(self, key: str, wanted: Wanted) -> Array:
        """Integer samples are scaled to [-1, 1), unless the dtype asks for the integers themselves."""
        import soundfile

        header = self._header
        (frames, _), own_dtype = self.describe(key, wanted)
        dtype = wanted.dtype or own_dtype
        if header.format in _WAVS:
            is_wide = DType.F64 in (dtype, own_dtype) or not dtype.is_float
            samples: Array = soundfile.read(
                self.path, dtype="float64" if is_wide else "float32", always_2d=True
            )[0]
        else:
            samples = self._decompressed
        if wanted.rate not in (None, header.samplerate):
            samples = _resampled(samples, header.samplerate, wanted.rate)[:frames]
        if dtype.is_float or header.subtype in ("FLOAT", "DOUBLE"):
            return samples
        full = 2 ** (_BITS.get(header.subtype, 16) - 1)
        # A lossy encoding, or resampling, can overshoot.
        integers: Array = np.rint(samples * np.float64(full)).clip(-full, full - 1).astype(np.int32)
        return integers + 128 if header.subtype == "PCM_U8" else integers

    @cached_property
    def _decompressed(self) -> Array:
        """Only decoding tells how many frames there are."""
        import soundfile

        content, header = self.path.read_bytes(), self._header
        if header.format == "OGG":
            sound_damage.check_ogg(content)
        if header.frames == _UNKNOWN_FRAMES:
            raise SpecError(f"its header does not give its length; {sound_damage.CONVERT_IT}")
        with soundfile.SoundFile(file := io.BytesIO(content)) as sound:
            samples: Array = sound.read(header.frames, "float32", always_2d=True)
        if len(samples) < header.frames and (header.format != "MP3" or sound_damage.states_length(content)):
            raise SpecError(
                f"it is cut off or damaged: {len(samples):,} of its {header.frames:,} frames are there"
            )
        sound_damage.check_rest(content, file.tell())
        return samples


def _resampled(samples: Array, rate: int, new_rate: int) -> Array:
    """It goes on a little into silence, so that the caller decides how the length is rounded."""
    import soxr

    resampled: Array = soxr.resample(np.pad(samples, [(0, rate // new_rate + 1), (0, 0)]), rate, new_rate)
    return resampled
