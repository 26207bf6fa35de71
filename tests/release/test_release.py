"""What earlier releases stored still opens and runs, and so do the programs that were written for them."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.pipeline import plan_without_device
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import read_tuning
from dynfuse.tuning.format1 import in_current_words
from tests.support.commands import python, report_in, snapshot

HERE = Path(__file__).parent
RELEASES = sorted(program.parent.name for program in HERE.glob("*/program.py"))
LOCKS = sorted(lock.relative_to(HERE).parts[:2] for lock in HERE.glob("*/*/spec.lock.yaml"))
#: Every release has stored these two.
RUN = "run model.yaml --device cpu --target portable --tuning tuning.json --out run"
SWEEP = "run model.yaml --device cpu --sweep rows=1,2 --repeat 2 --out sweep"

each_release = pytest.mark.parametrize("release", RELEASES)


def words_in(schedule):
    """Its family, its variant and its sizes. Punctuation, and names that have changed since, don't count."""
    return [word for word in re.findall(r"\w+", re.sub(r"entry='\w+'", "", schedule)) if word != "streamed"]


def texts_in(folder):
    return {text.name: text.read_text() for text in Path(folder).glob("*.txt")}


@pytest.fixture
def stored(tmp_path, release):
    shutil.copytree(HERE / release, tmp_path, dirs_exist_ok=True)


@each_release
@pytest.mark.parametrize("source", ["tuning", "lock", "tuning of format 2"])
@pytest.mark.parametrize("target", TargetName)
def test_pinned_configurations_select_the_same_families_and_tilings(release, target, source):
    pinned, origin = HERE / release / "pinned", "lock" if source == "lock" else "file"
    path = pinned / f"{target}.lock.yaml" if source == "lock" else HERE / release / "families.yaml"
    released = read_tuning(pinned / f"{target}.json")
    tunings = {"tuning": released, "tuning of format 2": read_tuning(HERE / "format2" / f"{release}.json")}
    spec = jobs_of(path, Overrides())[0].resolve()
    plan = plan_without_device(spec, typical_target(target), tuning=tunings.get(source))

    kernels = {kernel.results[0]: kernel for kernel in plan.kernels if kernel.results[0] in plan.outputs}
    taken = {
        output: (kernel.choice.origin, words_in(f"{kernel.schedule}; {kernel.launches[0]}"))
        for output, kernel in kernels.items()
    }
    schedules = json.loads((pinned / "schedules.json").read_text())[target]
    assert taken == {output: (origin, words_in(schedule)) for output, schedule in schedules.items()}
    assert Counter(frozenset(kernel.choice.configuration.items()) for kernel in kernels.values()) == Counter(
        frozenset(in_current_words(choice.configuration).items()) for choice in released.values()
    )
    assert not plan.warnings


@pytest.mark.parametrize(
    ("release", "folder", "command", "origin"),
    [(release, folder, f"{folder}/spec.lock.yaml", "lock") for release, folder in LOCKS]
    + [(release, "run", "model.yaml --tuning tuning.json", "file") for release in RELEASES],
)
def test_a_stored_run_is_repeated(cli, stored, folder, command, origin):
    report, before = cli(f"run {command} --target portable --out again --json").json, report_in(folder)
    assert report["status"] == "passed"
    assert [kernel["origin"] for kernel in report["kernels"]] == [origin] * len(before["kernels"])
    elsewhere = ("the device differs", "the driver differs", "the release differs")
    # Two kernels of the decoder's first step read its length from a tensor. Today's take an argument.
    stale = ["the lock is stale: it has no configuration for 2 of 8 kernels"] * (folder == "decoder")
    assert [warning for warning in report["warnings"] if not warning.startswith(elsewhere)] == stale
    assert texts_in("again") == texts_in(folder)
    assert len([*Path("again").glob("*.png")]) == len([*Path(folder).glob("*.png")])

    compared = cli(f"compare {folder} again --json").json
    assert compared["status"] == "passed"
    (run,) = compared["runs"]
    assert "output y" in [check["name"] for check in run["checks"]]
    assert len(run["checks"]) == len(before["outputs"])
    assert [change for change in run["changes"] if change["section"] in ("params", "inputs")] == []


@each_release
def test_a_stored_sweep_compares_with_a_new_one(cli, stored):
    assert cli(SWEEP.replace("--out sweep", "--out again")).status == 0
    compared = cli("compare sweep again --json").json
    assert (compared["status"], [run["label"] for run in compared["runs"]]) == (
        "passed",
        ["rows=1", "rows=2"],
    )


@each_release
@pytest.mark.parametrize(("command", "runs"), [(RUN, "run"), (SWEEP, "sweep/model")], ids=["run", "sweep"])
def test_stored_runs_are_resumed_or_else_replaced(cli, stored, command, runs):
    before = snapshot(runs)
    resumed = cli(f"{command} --resume")
    assert resumed.status == 0 and "had finished already" in resumed.out
    assert snapshot(runs) == before
    assert cli(command).status == 0
    assert all(page.stat().st_size for page in Path(runs).rglob("report.html"))


@each_release
def test_a_program_written_for_the_release_runs(tmp_path, monkeypatch, release):
    monkeypatch.chdir(tmp_path)
    finished = python(HERE / release / "program.py")
    assert finished.status == 0, finished.out + finished.err


@pytest.mark.parametrize("release", ["checkpoint1"])
def test_a_stored_checkpoint_is_resumed(cli, stored):
    resumed = cli("run model.yaml --out run --resume --json").json
    unbroken = cli("run model.yaml --out unbroken --json").json
    assert (resumed["status"], resumed["steps"]["resumed_after"]) == ("passed", 7)
    assert cli("compare unbroken run").status == 0
    for name, points in unbroken["curves"]["loss"].items():
        np.testing.assert_allclose(resumed["curves"]["loss"][name], points, rtol=1e-5)
