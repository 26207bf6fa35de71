"""What release 0.1.0 stored still opens and runs, and so does a program that was written for it."""

import json
import re
import shutil
from pathlib import Path

import pytest

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.pipeline import plan_without_device
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import read_tuning
from tests.support.commands import python, snapshot

RELEASE = Path(__file__).parent / "0.1.0"
RUN = "run model.yaml --device cpu --target portable --tuning tuning.json --out run"
SWEEP = "run model.yaml --device cpu --sweep rows=1,2 --repeat 2 --out sweep"


def sizes_in(schedule):
    return re.findall(r"\d+", schedule)


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("origin", ["file", "lock"])
@pytest.mark.parametrize("target", TargetName)
def test_pinned_configurations_select_the_same_kernels(target, origin):
    pinned = RELEASE / "pinned"
    path = pinned / f"{target}.lock.yaml" if origin == "lock" else RELEASE / "families.yaml"
    tuning = read_tuning(pinned / f"{target}.json") if origin == "file" else None
    spec = jobs_of(path, Overrides())[0].resolve()
    plan = plan_without_device(spec, typical_target(target), tuning=tuning)

    taken = {
        kernel.results[0]: (kernel.choice.origin, sizes_in(f"{kernel.schedule}; {kernel.launches[0]}"))
        for kernel in plan.kernels
        if kernel.results[0] in plan.outputs
    }
    schedules = json.loads((pinned / "schedules.json").read_text())[target]
    assert taken == {output: (origin, sizes_in(schedule)) for output, schedule in schedules.items()}
    assert not plan.warnings


@pytest.mark.parametrize(
    ("command", "origin"),
    [("run/spec.lock.yaml", "lock"), ("model.yaml --tuning tuning.json", "file")],
    ids=["lock", "tuning"],
)
def test_a_stored_run_is_repeated(cli, stored, command, origin):
    report = cli(f"run {command} --target portable --out again --json").json
    assert report["status"] == "passed"
    assert [kernel["origin"] for kernel in report["kernels"]] == [origin, origin]
    elsewhere = ("the device differs", "the driver differs", "the release differs")
    assert [warning for warning in report["warnings"] if not warning.startswith(elsewhere)] == []

    compared = cli("compare run again --json").json
    assert compared["status"] == "passed"
    (run,) = compared["runs"]
    assert [check["name"] for check in run["checks"]] == ["output y"]
    assert [change for change in run["changes"] if change["section"] in ("params", "inputs")] == []


def test_a_stored_sweep_compares_with_a_new_one(cli, stored):
    assert cli(SWEEP.replace("--out sweep", "--out again")).status == 0
    compared = cli("compare sweep again --json").json
    assert (compared["status"], [run["label"] for run in compared["runs"]]) == (
        "passed",
        ["rows=1", "rows=2"],
    )


@pytest.mark.parametrize(("command", "runs"), [(RUN, "run"), (SWEEP, "sweep/model")], ids=["run", "sweep"])
def test_stored_runs_are_resumed_or_else_replaced(cli, stored, command, runs):
    before = snapshot(runs)
    resumed = cli(f"{command} --resume")
    assert resumed.status == 0 and "had finished already" in resumed.out
    assert snapshot(runs) == before
    assert cli(command).status == 0
    assert all(page.stat().st_size for page in Path(runs).rglob("report.html"))


def test_a_program_written_for_the_release_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished = python(RELEASE / "program.py")
    assert finished.status == 0, finished.out + finished.err
