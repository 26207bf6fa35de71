import struct
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import write
from tests.support.specs import read, reading, refusal

soundfile = pytest.importorskip("soundfile")

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
layouts = pytest.mark.parametrize(("channels", "extensible"), [(1, False), (2, False), (1, True), (2, True)])


def save(data, bits, channels=1, encoding=PCM, extensible=False, length=None, after=b""):
    frame = channels * bits // 8
    form = struct.pack(
        "<HHIIHH", EXTENSIBLE if extensible else encoding, channels, 8000, 8000 * frame, frame, bits
    )
    if extensible:
        form += struct.pack("<HHIH", 22, bits, 0, encoding) + bytes.fromhex("000000001000800000aa00389b71")
    body = (
        b"WAVEfmt "
        + struct.pack("<I", len(form))
        + form
        + b"data"
        + struct.pack("<I", len(data) if length is None else length)
    )
    Path("a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body + data)) + body + data + after)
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
    assert "cut off" in refusal(reading(save(bytes(8), 16, length=3 << 30))).cause


@pytest.mark.parametrize("sample", [b"\0\0", b"\0\x40", b"ab"])
@pytest.mark.parametrize("length", [0, 20, 198])
def test_samples_beyond_a_stale_header_are_not_dropped(sample, length):
    cause = refusal(reading(save(sample * 100, 16, length=length))).cause
    assert f"counts {length} bytes of data, but {200 - length} more follow" in cause


@pytest.mark.parametrize("pad", [b"", b"\0"])
@pytest.mark.parametrize("tags", [b"", b"LIST\4\0\0\0INFOnote\1\0\0\0a\0", b"TAG" + bytes(125)])
def test_metadata_may_follow_the_samples(pad, tags):
    assert read(save(b"abc", 8, after=pad + tags), "u8").tolist() == [[97], [98], [99]]


def tone(rate, seconds=1, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


KINDS = {
    "a.wav": {},
    "big-endian.wav": {"endian": "BIG"},
    "rf64.wav": {"format": "RF64"},
    "a.flac": {},
    "a.ogg": {},
    "a.opus": {"format": "OGG", "subtype": "OPUS"},
    "a.mp3": {},
}


@pytest.mark.parametrize("file", KINDS)
def test_each_format_is_read_at_any_rate(file):
    soundfile.write(file, np.stack([tone(48000), -tone(48000)], axis=1), 48000, **KINDS[file])
    Path(file).write_bytes(Path(file).read_bytes() + b"TAG" + b"title".ljust(125))
    assert read(file).shape == (48000, 2)
    error = 1e-4 if file.endswith(("wav", "flac")) else 0.03
    for rate in (16000, 48000, 50000):
        wanted, inner = np.stack([tone(rate), -tone(rate)], axis=1), slice(rate // 20, -rate // 20)
        samples = read(file, rate=rate)
        assert (samples.shape, samples.dtype) == (wanted.shape, np.float32)
        np.testing.assert_allclose(samples[inner], wanted[inner], atol=error)
        np.testing.assert_allclose(read(file, "i16", rate=rate)[inner] / 2**15, wanted[inner], atol=error)


@pytest.mark.parametrize("file", KINDS)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) * 2 // 3],
        lambda data: data[:-10],
        lambda data: data[: len(data) // 2] + data[len(data) // 2 + 900 :],
        lambda data: data * 2,
    ],
    ids=["cut", "nearly whole", "gap", "joined"],
)
def test_no_format_gives_a_part_of_its_sound(file, damage):
    soundfile.write(file, np.random.default_rng(0).normal(0, 0.1, 32000), 16000, **KINDS[file])
    Path(file).write_bytes(damage(Path(file).read_bytes()))
    assert f"cannot read '{file}'" in refusal(reading(file)).cause


def test_a_length_that_is_missing_is_not_guessed():
    loud_then_quiet = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 8000), np.zeros(64000)])
    soundfile.write("a.mp3", loud_then_quiet, 16000)
    Path("a.mp3").write_bytes(Path("a.mp3").read_bytes().replace(b"Xing", bytes(4)))
    assert "its header gives no length, or too short a one" in refusal(reading("a.mp3")).cause
    soundfile.write("a.flac", loud_then_quiet, 16000)
    whole = Path("a.flac").read_bytes()
    Path("a.flac").write_bytes(whole[:22] + bytes(4) + whole[26:])
    assert "its header does not give its length" in refusal(reading("a.flac")).cause


def test_resampling_removes_what_is_too_high_and_rounds_the_length_up():
    soundfile.write("a.wav", tone(44100, hertz=9000), 44100)
    assert np.abs(read("a.wav", rate=16000)[500:-500]).max() < 1e-4
    for frames, wanted in {0: 0, 1: 1, 441: 160, 442: 161}.items():
        soundfile.write("a.wav", np.zeros(frames), 44100)
        assert read("a.wav", rate=16000).shape == (wanted, 1)


RESAMPLING = """
    params: {frames: null, rate: 16000}
    tensors:
      x: {shape: [$frames, 1], data: {file: own.wav, rate: $rate}}
      y: {}
    operators: [y = x]
"""


def test_a_file_on_the_command_line_gets_the_rate_of_its_tensor(cli):
    soundfile.write("own.wav", tone(8000), 8000)
    soundfile.write("other.flac", tone(44100, seconds=0.5), 44100)
    np.save("array.npy", np.zeros((7, 1), np.float32))
    write("s.yaml", RESAMPLING)
    for option, frames in {"": 16000, "--input x=other.flac": 8000, "--input x=array.npy": 7}.items():
        assert cli(f"run s.yaml --repeat 1 --out o {option}").status == 0
        samples = np.load("o/outputs.npz")["y"]
        assert samples.shape == (frames, 1)
        assert cli("run o/spec.lock.yaml --repeat 1 --out again").status == 0
        np.testing.assert_array_equal(np.load("again/outputs.npz")["y"], samples)


def test_mp3_inside_a_wav_is_refused_since_its_length_is_only_estimated():
    soundfile.write("a.mp3", tone(8000), 8000)
    data = Path("a.mp3").read_bytes()
    form = struct.pack("<HHIIHHHHIHHH", 0x55, 1, 8000, 1000, 1, 0, 12, 1, 2, 72, 1, 0)
    body = b"WAVEfmt " + struct.pack("<I", len(form)) + form + b"data" + struct.pack("<I", len(data)) + data
    Path("a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert "it holds MP3 inside a WAV" in refusal(reading("a.wav")).cause


def test_refusals():
    np.save("a.npy", np.zeros(3))
    assert "'rate' is for sound files" in refusal(reading("a.npy", rate=8000)).cause
    assert "greater than 0" in refusal(reading("a.wav", rate=0)).cause
    soundfile.write("own.wav", tone(8000), 8000, format="AIFF")
    assert "its format is AIFF" in refusal(RESAMPLING).cause
