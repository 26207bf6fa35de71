import struct
from pathlib import Path

import numpy as np
import pytest

from tests.support.specs import read, reading, refusal

pytest.importorskip("soundfile")

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
layouts = pytest.mark.parametrize(("channels", "extensible"), [(1, False), (2, False), (1, True), (2, True)])


def save(data, bits, channels=1, encoding=PCM, extensible=False, length=None):
    frame = channels * bits // 8
    form = struct.pack(
        "<HHIIHH", EXTENSIBLE if extensible else encoding, channels, 8000, 8000 * frame, frame, bits
    )
    if extensible:
        form += struct.pack("<HHIH", 22, bits, 0, encoding) + bytes.fromhex("000000001000800000aa00389b71")
    body = (
        b"WAVEfmt " + struct.pack("<I", len(form)) + form + b"data" + struct.pack("<I", length or len(data))
    )
    Path("a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body + data)) + body + data)
    return "a.wav"


@layouts
@pytest.mark.parametrize("bits", [8, 16, 24, 32])
def test_integer_samples_are_scaled_unless_the_dtype_is_an_integer(bits, channels, extensible):
    full = 2 ** (bits - 1)
    samples = np.array([-full, -1, 0, full - 1]).reshape(-1, channels)
    stored = samples + 128 * (bits == 8)
    data = b"".join(int(each).to_bytes(bits // 8, "little", signed=bits > 8) for each in stored.flat)
    file = save(data, bits, channels, extensible=extensible)
    np.testing.assert_array_equal(read(file), np.float32(samples / full), strict=True)
    np.testing.assert_array_equal(read(file, "f64"), samples / full)
    np.testing.assert_array_equal(read(file, "i32"), stored)


@layouts
@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_float_samples_are_kept(dtype, channels, extensible):
    samples = np.array([-1.5, 0.1, 0, 2], dtype).reshape(-1, channels)
    file = save(samples.tobytes(), 8 * samples.itemsize, channels, FLOAT, extensible)
    np.testing.assert_array_equal(read(file), samples, strict=True)
    assert "would change" in refusal(reading(file, "i16")).cause


def test_a_cut_off_file_is_refused_but_one_from_a_pipe_is_not():
    assert "cut off: 8 of its 100 bytes" in refusal(reading(save(bytes(8), 16, length=100))).cause
    assert read(save(bytes(8), 16, length=0xFFFFFFFF)).shape == (4, 1)
