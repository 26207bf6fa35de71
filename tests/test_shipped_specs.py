"""The examples and the regression specs, on each target. The plugin runs the latter on the default one."""

import pytest

from dynfuse.experiments.jobs import Overrides, find_specs, jobs_of, point_label
from tests.support.hub import passing_outcome
from tests.support.specs import SPECS

RESNET = SPECS / "examples" / "resnet18.yaml"
#: These download their networks, or take long. They have tests here, in tests/onnx and in tests/examples.
TESTED_APART = {
    *("resnet18", "photos", "minilm", "llama", "sampling", "whisper", "physics_informed"),
    *("digits", "gpt", "gpt_write", "lora", "lora_model", "lora_write"),
}
JOBS = [
    job
    for path in find_specs([SPECS / "examples", SPECS / "regression"])
    if path.stem not in TESTED_APART
    for job in jobs_of(path, Overrides())
]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.header.name} {point_label(job.point)}".strip())
def test_each_passes(job, placement):
    assert passing_outcome(job, placement).result.checks


def test_digits_are_learnt(placement):
    if placement["device"] != "gpu" and placement["target"] != "cpu":
        pytest.skip("a GPU's schedule is too slow on a CPU for 690 steps")
    (job,) = jobs_of(SPECS / "examples" / "digits.yaml", Overrides())
    report = passing_outcome(job, placement).result
    assert report.metrics["accuracy"].validation >= 0.92


@pytest.mark.parametrize(
    "job", jobs_of(RESNET, Overrides(sweep={"precision": ["f32", "f16"]})), ids=["f32", "f16"]
)
def test_resnet18_knows_the_cat(job, placement):
    assert len(passing_outcome(job, placement).result.run_kernels) <= 30
