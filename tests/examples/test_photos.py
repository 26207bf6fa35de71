"""photos.yaml, on photos of different sizes."""

import shutil

import numpy as np
import pytest
from PIL import Image

import dynfuse
from dynfuse.experiments.jobs import Overrides, jobs_of
from tests.support.hub import passing_outcome, unreachable
from tests.support.specs import SPECS

EXAMPLES = SPECS / "examples"


def job_for(folder=None):
    (job,) = jobs_of(EXAMPLES / "photos.yaml", Overrides(inputs={"photos": str(folder)} if folder else {}))
    if cause := unreachable(job):
        pytest.skip(cause)
    return job


def test_each_photo_gets_what_resnet18_makes_of_it_once_pillow_has_shrunk_it():
    job_for()
    results = dynfuse.run_reference(EXAMPLES / "photos.yaml")
    assert results["label"].tolist()[:2] == [285, 967]  # Egyptian cat, espresso
    portrait = Image.open(EXAMPLES / "photos" / "hopper.jpg").convert("RGB")
    shrunk = np.asarray(portrait.resize((224, 224), Image.Resampling.BILINEAR))
    logits = dynfuse.run_reference(EXAMPLES / "resnet18.yaml", {"photo": shrunk})["logits"][0]
    assert results["label"][2] == logits.argmax()
    # Pillow rounds its pixels.
    assert results["confidence"][2] == pytest.approx(1 / np.exp(logits - logits.max()).sum(), abs=0.02)


@pytest.mark.networks
def test_it_names_each_file_of_a_folder(placement, tmp_path):
    if placement["device"] != "gpu" and placement["target"] != "cpu":
        pytest.skip("a GPU's schedule is too slow on a CPU for a whole network")
    shutil.copy(EXAMPLES / "photos" / "coffee.jpg", tmp_path)
    for name, size in [("IMG_1.JPG", (4032, 3024)), ("small.png", (120, 80))]:
        Image.open(EXAMPLES / "cat.png").resize(size).save(tmp_path / name)
    lines = passing_outcome(job_for(tmp_path), placement).run.rendered.texts["label"].splitlines()
    assert lines == ["IMG_1.JPG: Egyptian cat", "coffee.jpg: espresso", "small.png: Egyptian cat"]
