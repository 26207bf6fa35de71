"""Examples whose networks come from the Hugging Face hub."""

from functools import cache

import pytest

from dynfuse.errors import SpecError
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.records import Refusal
from dynfuse.experiments.run.outcomes import run_job
from dynfuse.target import TargetName


@cache
def unreachable(job):
    """Why a network from the hub cannot be had here, if it cannot."""
    try:
        job.resolve()
    except SpecError as error:
        if "cannot fetch" in error.cause or " extra" in error.cause:
            return error.cause
    return None


def passing_outcome(job, placement):
    if "hf://" in str(job.document.root.plain()):
        if placement["device"] != "gpu" and placement["target"] != "cpu":
            pytest.skip("a GPU's schedule is too slow on a CPU for a whole network")
        if cause := unreachable(job):
            pytest.skip(cause)
    outcome = run_job(job, RunOptions(placement["device"], TargetName(placement["target"]), repeat=0))
    result = outcome.result
    assert result.status == "passed", result.error if isinstance(result, Refusal) else result.checks
    return outcome
