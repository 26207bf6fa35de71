"""The examples and the regression specs, on each target. The plugin runs the latter on the default one."""

from functools import cache

import pytest

from dynfuse.errors import SpecError
from dynfuse.experiments.jobs import Overrides, RunOptions, find_specs, jobs_of, point_label
from dynfuse.experiments.outcomes import run_job
from dynfuse.experiments.records import Refusal
from dynfuse.target import TargetName
from tests.support.specs import SPECS

RESNET = SPECS / "examples" / "resnet18.yaml"
JOBS = [
    job
    for path in find_specs([SPECS / "examples", SPECS / "regression"])
    # These two download their networks. tests/onnx/test_networks.py runs the second.
    if path.stem not in ("resnet18", "minilm")
    for job in jobs_of(path, Overrides())
]


@cache
def unreachable(job):
    """Why a network from the hub cannot be had here, if it cannot."""
    try:
        job.resolve()
    except SpecError as error:
        if "cannot fetch" in error.cause or " extra" in error.cause:
            return error.cause
    return None


def passing_report(job, placement):
    if "hf://" in str(job.document.root.plain()):
        if placement["device"] != "gpu" and placement["target"] != "cpu":
            pytest.skip("a GPU's schedule is too slow on a CPU for a whole network")
        if cause := unreachable(job):
            pytest.skip(cause)
    result = run_job(job, RunOptions(placement["device"], TargetName(placement["target"]), repeat=0)).result
    assert result.status == "passed", result.error if isinstance(result, Refusal) else result.checks
    return result


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.header.name} {point_label(job.point)}".strip())
def test_each_passes(job, placement):
    assert passing_report(job, placement).checks


@pytest.mark.parametrize(
    "job", jobs_of(RESNET, Overrides(sweep={"precision": ["f32", "f16"]})), ids=["f32", "f16"]
)
def test_resnet18_knows_the_cat(job, placement):
    assert len(passing_report(job, placement).run_kernels) <= 30
