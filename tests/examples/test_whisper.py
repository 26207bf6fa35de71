"""whisper.yaml, against transformers and against what was said."""

import numpy as np
import pytest

from dynfuse import SpecError
from dynfuse.experiments.jobs import Overrides, jobs_of
from tests.support.hub import passing_outcome, unreachable
from tests.support.specs import SPECS

soundfile = pytest.importorskip("soundfile")

WHISPER, SPEECH = SPECS / "examples" / "whisper.yaml", SPECS / "examples" / "speech.wav"
SAID = " The quick brown fox jumps over the lazy dog."

pytestmark = pytest.mark.networks


def test_it_hears_what_transformers_hears(placement):
    (job,) = jobs_of(WHISPER, Overrides(keep=("spectrogram",)))
    run = passing_outcome(job, placement).run
    assert run.rendered.texts == {"token": SAID}
    assert not any("conv1d" in name for kernel in run.report.run_kernels for name in kernel.operators)

    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    samples, rate = soundfile.read(SPEECH)
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=rate).input_features[0]
    np.testing.assert_allclose(run.outputs["spectrogram"][0].T, features, atol=1e-3)
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    wanted = model.generate(torch.from_numpy(features)[None], language="en", task="transcribe")
    assert run.outputs["token"].ravel().tolist() == [*wanted[0].tolist(), 50257]


def test_it_takes_a_stereo_file_at_another_rate(tmp_path):
    samples, _ = soundfile.read(SPEECH)
    faster = np.fft.irfft(np.fft.rfft(samples), samples.size * 441 // 160) * 441 / 160
    soundfile.write(tmp_path / "a.wav", np.stack([faster, faster / 2], axis=1), 44100)
    (job,) = jobs_of(WHISPER, Overrides(inputs={"audio": str(tmp_path / "a.wav")}))
    assert passing_outcome(job, {"device": "cpu", "target": "cpu"}).run.rendered.texts == {"token": SAID}


def test_it_refuses_a_recording_that_it_would_cut(tmp_path):
    (job,) = jobs_of(WHISPER, Overrides(inputs={"audio": str(tmp_path / "a.wav")}))
    soundfile.write(tmp_path / "a.wav", np.zeros(30 * 8000), 8000)
    if cause := unreachable(job):
        pytest.skip(cause)
    assert job.resolve().inputs["audio"].shape == (480_000, 1)
    soundfile.write(tmp_path / "a.wav", np.zeros(30 * 8000 + 1), 8000)
    with pytest.raises(SpecError, match="at_most_30_seconds"):
        job.resolve()
