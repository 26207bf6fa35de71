"""No result of an earlier command passes for one of the latest, and none is lost."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dynfuse.cli import batch
from tests.support.commands import DOUBLE, report_in, snapshot, write

SWEEP = "run s.yaml --sweep n=2,3 --out after"


def twice(cli, command):
    """Runs it, and keeps a copy as the baseline."""
    write("s.yaml", DOUBLE)
    assert cli(command).status == 0
    shutil.copytree("after", "before")


def results(folder):
    return {path.name for path in Path(folder).iterdir() if path.suffix in (".html", ".npz", ".csv")}


@pytest.mark.parametrize(
    "fault", ["--set n=-1", "--device abacus", "--tuning gone.json", "--set n=[", "--target cuda"]
)
def test_a_refused_run_sets_the_earlier_one_aside_until_it_is_resumed(cli, fault):
    twice(cli, "run s.yaml --out after")
    mine = write("after/notes.txt", "mine")
    earlier = snapshot("after")
    for _ in range(2):
        assert cli(f"run s.yaml --out after {fault}").status >= 2
    assert not results("after") and not Path("after/report.json").exists() and mine.exists()
    assert set(snapshot("after").values()) > set(earlier.values())
    compared = cli("compare before after")
    assert (compared.status, "only outdated runs" in compared.err) == (2, True)
    assert "had finished" in cli("run s.yaml --out after --resume").out
    assert snapshot("after") == earlier


def test_a_run_after_a_refusal_may_read_the_earlier_outputs_and_leaves_no_trace_of_it(cli):
    twice(cli, "run s.yaml --out after")
    command = "run s.yaml --out after --input x=after/outputs.npz"
    assert (cli(f"{command} --keep nothing").status, cli(command).status) == (2, 0)
    assert (np.load("after/outputs.npz")["y"] == 2 * np.load("before/outputs.npz")["y"]).all()
    assert not list(Path("after").glob("*outdated*"))


@pytest.mark.parametrize(("formula", "status"), [("scaled[2]", 1), ("scaled[9]", 2)], ids=["one", "all"])
def test_refused_points_are_missing_from_a_comparison(cli, formula, status):
    twice(cli, SWEEP)
    write("s.yaml", DOUBLE.replace("relu(scaled)", f"relu(scaled) + 0 * {formula}"))
    assert cli(SWEEP).status == 2
    assert not results("after/s/n=2") and results("after") == {"summary.csv", "summary.html"}
    assert cli("compare before after").status == cli("compare before/s after/s").status == status


def test_points_that_are_left_out_stay_but_are_not_compared(cli):
    twice(cli, f"{SWEEP} --sweep n=4")
    kept = snapshot("after/s/n=4")
    assert cli(SWEEP).status == 0
    assert snapshot("after/s/n=4").items() > kept.items()
    compared = cli("compare before after --json")
    assert (compared.status, compared.json["only_in_first"]) == (1, ["n=4"])
    assert "n=4 is outdated" in cli("compare after after").out
    for named in ("after/s/n=4", "after/s/n=4/report.json"):
        assert cli(f"compare before/s/n=4 {named}").status == 2
    assert "3 runs had finished" in cli(f"{SWEEP} --sweep n=4 --resume").out
    assert cli("compare before after --json").json["outdated"] == []


@pytest.mark.parametrize(
    ("earlier", "latest"),
    [("--sweep n=2,3", ""), ("", "--sweep n=2,3"), ("--sweep n=2,3", "--sweep n=2,3 --set label=other")],
    ids=["sweep-then-run", "run-then-sweep", "renamed"],
)
def test_only_the_latest_command_counts_whatever_the_layout(cli, earlier, latest):
    write("s.yaml", "name: $label", DOUBLE.replace("n: 3", "n: 3, label: first"))
    cli(f"run s.yaml --out after {earlier}")
    for out in ("after", "fresh"):
        assert cli(f"run s.yaml --set factor=5 --out {out} {latest}").status == 0
    compared = cli("compare after fresh --json")
    assert (compared.status, len(compared.json["runs"])) == (0, 2 if latest else 1)
    assert Path("after/summary.html").exists() == bool(latest)


def test_runs_that_were_given_folders_of_their_own_are_left_alone(cli):
    write("s.yaml", DOUBLE)
    cli("run s.yaml --out after/mine")
    mine = snapshot("after/mine")
    assert (cli(SWEEP).status, cli(SWEEP).status, snapshot("after/mine")) == (0, 0, mine)


def test_an_interrupted_sweep_has_only_the_points_that_it_finished(cli, monkeypatch):
    def run_job(job, *arguments, original=batch.run_job):
        if job.point["n"] == 3:
            raise KeyboardInterrupt
        return original(job, *arguments)

    twice(cli, SWEEP)
    with monkeypatch.context() as patched:
        patched.setattr(batch, "run_job", run_job)
        assert cli(SWEEP).status == 130
    assert not results("after")
    assert cli("compare before after --json").json["only_in_first"] == ["n=3"]
    assert "2 runs had finished" in cli(f"{SWEEP} --resume").out
    assert (cli("compare before after").status, list(Path("after").rglob("*outdated*"))) == (0, [])


@pytest.mark.parametrize(
    "flag",
    [
        *("--no-save", "--repeat 2", "--check", "--keep scaled", "--no-fuse", "--tune", "--target portable"),
        *("--set factor=3", "--input x=x.npy", "--tuning t.json"),
    ],
)
def test_resume_runs_again_when_a_flag_comes_or_goes(cli, flag):
    write("s.yaml", DOUBLE)
    write("t.json", '{"format": 1, "kernels": {"other": {"threads": 1}}}')
    np.save("x.npy", np.float32([1, 2, 3]))
    outcomes = [cli(f"run s.yaml --out o --resume {flags}") for flags in ("", flag, flag, "")]
    assert [each.status for each in outcomes] == [0] * 4
    assert ["had finished" in each.out for each in outcomes] == [False, False, True, False]


def test_resume_takes_as_many_samples_as_it_is_asked_for(cli):
    write("s.yaml", DOUBLE)
    for count in (2, 4, 1):
        cli(f"run s.yaml --out o --resume --repeat {count}")
        assert len(report_in("o")["timing"]["samples_us"]) == count
