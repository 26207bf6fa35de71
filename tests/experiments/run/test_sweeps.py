import csv
import shutil
from pathlib import Path

from tests.support.commands import DOUBLE, report_in, snapshot, write


def summary_in(folder):
    with Path(folder, "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_point_runs_though_one_is_refused(cli):
    write("s.yaml", DOUBLE, "sweep: {n: [9], factor: [2, 0.5]}")
    done = cli("run s.yaml --sweep n=-1,3 --out o")
    assert (done.status, "2 errors, 2 passed" in done.out) == (2, True)
    rows = summary_in("o")
    assert [(row["n"], row["factor"], row["status"], row["folder"]) for row in rows] == [
        ("-1", "2", "error", ""),
        ("-1", "0.5", "error", ""),
        ("3", "2", "passed", "s/n=3,factor=2"),
        ("3", "0.5", "passed", "s/n=3,factor=0.5"),
    ]
    report = report_in("o/s/n=3,factor=0.5")
    assert float(rows[3]["median_us"]) == round(report["timing"]["median_us"], 3)
    assert report["point"] == {"n": 3, "factor": 0.5}


def test_a_param_that_is_set_is_not_swept(cli):
    write("s.yaml", DOUBLE, "sweep: {n: [1, 2], factor: [2, 3]}")
    assert [each["point"] for each in cli("run s.yaml --set n=3 --json").json] == [
        {"factor": 2},
        {"factor": 3},
    ]
    (folder,) = Path("outputs/s").iterdir()
    assert [row["folder"] for row in summary_in(folder)] == ["factor=2", "factor=3"]
    assert cli("run s.yaml --set n=3 --set factor=2 --json").json["point"] == {}


def test_a_runaway_sweep_is_refused(cli):
    values = ",".join(map(str, range(200)))
    done = cli(f"run --sweep n={values} --sweep factor={values}", write("s.yaml", DOUBLE))
    assert (done.status, "40,000 points" in done.err) == (2, True)


def test_resume_runs_only_what_is_missing_or_out_of_date(cli):
    write("s.yaml", DOUBLE)
    command = "run s.yaml --out o --resume --sweep factor=1,2,3"
    assert cli(command).status == 0
    kept = snapshot("o/s/factor=1")
    shutil.rmtree("o/s/factor=2")
    Path("o/s/factor=3/outputs.npz").unlink()
    assert "1 run had finished already" in cli(f"{command},4").out
    assert snapshot("o/s/factor=1") == kept
    assert len(list(Path("o").rglob("outputs.npz"))) == len(summary_in("o")) == 4
    write("s.yaml", DOUBLE, "seed: 1")
    assert "had finished" not in cli(command).out
