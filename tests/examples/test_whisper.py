"""whisper.yaml, against transformers and against what was said."""

import numpy as np
import pytest

import dynfuse
from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.spec import read_document
from tests.support.hub import passing_outcome
from tests.support.specs import SPECS

soundfile = pytest.importorskip("soundfile")

WHISPER, SPEECH = SPECS / "examples" / "whisper.yaml", SPECS / "examples" / "speech.wav"
SAID = " The quick brown fox jumps over the lazy dog."
SECOND, END_OF_TEXT = 16000, 50257


def pieces_of(samples):
    spec = read_document(WHISPER).root.plain()
    cutting = {key: spec[key] for key in ("params", "blocks")} | {
        "tensors": {"samples": {}, "pieces": {}},
        "operators": ["pieces = cut_at_pauses(samples)"],
    }
    return dynfuse.run_reference(cutting, {"samples": samples}, {"frames": samples.size, "channels": 1})[
        "pieces"
    ]


@pytest.mark.parametrize(
    ("frames", "count"),
    [(100, 1), (30 * SECOND, 1), (30 * SECOND + 1, 2), (80 * SECOND, 3), (80 * SECOND + 1, 4)],
)
def test_each_sample_is_in_one_piece_and_the_cuts_are_in_pauses(frames, count):
    samples = np.random.default_rng(0).uniform(0.5, 1, frames).astype(np.float32)
    is_pause = np.arange(frames) % (4 * SECOND) < 0.3 * SECOND
    samples[is_pause] /= 100
    pieces = pieces_of(samples)
    assert pieces.shape == (count, 30 * SECOND)
    np.testing.assert_array_equal(pieces[pieces != 0], samples)
    assert is_pause[np.count_nonzero(pieces, axis=1).cumsum()[:-1]].all()


@pytest.mark.networks
def test_it_hears_what_transformers_hears_in_each_piece(placement, tmp_path):
    sentence, _ = soundfile.read(SPEECH)
    # Two and a half minutes, in which the sentences come ever further apart and ever softer.
    recording = np.concatenate([np.pad(sentence / (1 + n), (0, (2 + n) * SECOND // 4)) for n in range(24)])
    soundfile.write(tmp_path / "a.wav", recording, SECOND)
    overrides = Overrides(inputs={"audio": str(tmp_path / "a.wav")}, keep=("sounds", "spectrogram"))
    (job,) = jobs_of(WHISPER, overrides)
    run = passing_outcome(job, placement).run
    assert len(run.rendered.texts["token"].splitlines()) == 7
    assert not any("conv1d" in name for kernel in run.report.run_kernels for name in kernel.operators)

    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    features = transformers.WhisperFeatureExtractor()(list(run.outputs["sounds"]), sampling_rate=SECOND)
    features = np.stack(features.input_features)
    np.testing.assert_allclose(run.outputs["spectrogram"].swapaxes(1, 2), features, atol=1e-3)
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    wanted = model.generate(torch.from_numpy(features), language="en", task="transcribe").numpy()
    ended = np.pad(wanted, [(0, 0), (0, 1)], constant_values=END_OF_TEXT)
    assert run.outputs["token"][..., 0].T.tolist() == ended.tolist()


@pytest.mark.networks
def test_it_takes_a_stereo_file_at_another_rate(tmp_path):
    samples, _ = soundfile.read(SPEECH)
    faster = np.fft.irfft(np.fft.rfft(samples), samples.size * 441 // 160) * 441 / 160
    soundfile.write(tmp_path / "a.wav", np.stack([faster, faster / 2], axis=1), 44100)
    (job,) = jobs_of(WHISPER, Overrides(inputs={"audio": str(tmp_path / "a.wav")}))
    assert passing_outcome(job, {"device": "cpu", "target": "cpu"}).run.rendered.texts == {"token": SAID}
