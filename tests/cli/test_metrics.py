"""Metrics on the command line: in a run, a sweep and a comparison."""

import csv
import json
import re
from pathlib import Path

import jsonschema
import pytest

from dynfuse.experiments.records import schema_text
from dynfuse.report.progress import Bars
from tests.support.commands import report_in, write
from tests.support.regression import SLOPE, losses

STEPS, EPOCHS, VALIDATIONS = losses()
CONSTANT = """
    params: {level: 0.9}
    tensors: {x: {shape: [], data: {fill: $level}}, score: {metric: max}}
    operators: [score = -(-x)]
"""


def table_in(folder):
    with Path(folder, "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_report_has_each_metric_with_its_curves(cli):
    done = cli("run --out o", write("s.yaml", SLOPE))
    report = report_in("o")
    jsonschema.validate(report, json.loads(schema_text()))
    assert list(report["metrics"]) == ["fit", "loss"]
    value, validation = (pytest.approx(each[-1], 1e-4) for each in (EPOCHS, VALIDATIONS))
    assert report["metrics"]["loss"] == {"goal": "min", "value": value, "validation": validation}
    for kind, span, values in (("training", 1, STEPS), ("epochs", 3, EPOCHS), ("validation", 3, VALIDATIONS)):
        steps, found = zip(*report["curves"]["loss"][kind], strict=True)
        assert steps == tuple(range(span, 19, span)) and found == pytest.approx(values, 1e-4)
    assert re.search(rf"loss +min +{EPOCHS[-1]:#.4g} +{VALIDATIONS[-1]:#.4g} +█.*▁\n", done.out)
    assert done.out.index("validation") < done.out.index("device")


def test_batches_are_timed_once_unless_asked_and_all_their_kernels_are_kept(cli):
    for flags, samples in (("", 1), ("--repeat 2", 2)):
        report = cli(f"run --json --out o {flags}", write("s.yaml", SLOPE)).json
        assert len(report["timing"]["samples_us"]) == samples
        assert report["examples_per_second"] == pytest.approx(60e6 / report["timing"]["median_us"])
    assert report["batches"] == {"size": 4, "examples": 10, "validation_examples": 3, "steps_per_epoch": 3}
    assert [step["validates"] for step in report["other_steps"]] == [False, True]
    files = [each["source_file"] for plan in (report, *report["other_steps"]) for each in plan["kernels"]]
    assert sorted(files) == sorted(f"kernels/{path.name}" for path in Path("o/kernels").iterdir())
    explained = cli("explain s.yaml --source --target portable").out
    assert "An epoch's last batch" in explained and "\nValidation\n" in explained


def test_metrics_are_live_in_a_terminal(cli, monkeypatch):
    def show_metrics(bars, *arguments, original=Bars.show_metrics):
        original(bars, *arguments)
        bars.refresh()

    monkeypatch.setattr(Bars, "show_metrics", show_metrics)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = cli("run --json", write("s.yaml", SLOPE)).err
    for part in ("Epoch 1 of 6", "1/18", f"{STEPS[0]:#.4g}", "Epoch 6 of 6", f"{VALIDATIONS[-1]:#.4g}"):
        assert part in shown


@pytest.mark.parametrize("key", ["at_least", "at_most"])
def test_an_expectation_is_held_against_the_validation(cli, key):
    between = (EPOCHS[-1] + VALIDATIONS[-1]) / 2
    done = cli("run --json", write("s.yaml", SLOPE, f"expect: {{metrics: {{loss: {{{key}: {between}}}}}}}"))
    passes = (VALIDATIONS[-1] > between) == (key == "at_least")
    (check,) = done.json["checks"]
    assert (done.status, check["name"], check["passed"]) == (int(not passes), "metric loss", passes)


@pytest.mark.parametrize(("level", "status"), [(0.9, 0), (0.899999, 1)])
def test_a_bound_is_met_by_the_nearest_f32(cli, level, status):
    spec = write("s.yaml", CONSTANT, "expect: {metrics: {score: {at_least: 0.9}}}")
    done = cli(f"run --json --repeat 1 --set level={level}", spec)
    assert (done.status, done.json["metrics"]["score"]["validation"], done.json["curves"]) == (
        status,
        None,
        {},
    )


def test_the_reference_checks_batches_and_their_validation(cli):
    done = cli("run --check --json", write("s.yaml", SLOPE))
    assert done.status == 0 and "reference validation/loss" in [each["name"] for each in done.json["checks"]]
    done = cli("run --json", write("s.yaml", SLOPE, "expect: {tensors: {w: {values: 7}}}"))
    assert done.status == 1 and done.json["departure"]["detail"].startswith("each step agrees")


def test_a_sweep_is_ranked_by_its_first_metric_with_a_diverged_point_last(cli):
    done = cli("run --sweep rate=100,0.001,none,0.01 --out o", write("s.yaml", SLOPE))
    rows, order = table_in("o"), ["0.01", "0.001", "none", "100"]
    assert [row["rate"] for row in rows] == re.findall(r"^s rate=(\S+) +\w", done.out, re.MULTILINE) == order
    assert [row["status"] for row in rows] == ["passed", "passed", "error", "failed"]
    assert [float(row["loss"]) for row in rows[:2]] == pytest.approx(
        [losses(rate)[2][-1] for rate in (0.01, 0.001)], 1e-4
    )
    assert [row["fit"] for row in rows[2:]] == ["", "nan"]
    assert re.search(r"best +s rate=0.01: fit", done.out)


def test_a_sweep_in_which_every_point_diverges_has_no_best(cli):
    done = cli("run --sweep rate=100 --sweep epochs=6,7 --out o", write("s.yaml", SLOPE))
    assert done.status == 1 and "best" not in done.out and "passed" not in done.out
    assert 'class="winner"' not in Path("o/summary.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "columns"),
    [("level", ["params.level", "level"]), ("status", ["level", "metrics.status"]), ("=1", ["level", "'=1"])],
)
def test_a_metric_keeps_a_column_of_its_own_whatever_its_name(cli, name, columns):
    spec = {
        "params": {"level": 1},
        "tensors": {"x": {"shape": [], "dtype": "f32", "data": {"fill": "$level"}}, name: {"metric": "min"}},
        "operators": [{"op": "neg", "inputs": ["x"], "output": name}],
    }
    cli("run --sweep level=1,2 --repeat 1 --out o", write("s.yaml", json.dumps(spec)))
    assert [[row[each] for each in columns] for row in table_in("o")] == [["2", "-2.0"], ["1", "-1.0"]]


def test_compare_lets_a_metric_get_better_but_not_worse(cli):
    for out, rate in (("slow", 0.001), ("fast", 0.01), ("wild", 100)):
        cli(f"run --set rate={rate} --out {out}", write("s.yaml", SLOPE))

    def verdicts(arguments):
        (run,) = cli(f"compare --json {arguments}").json["runs"]
        return {each["passed"] for each in run["checks"] if each["name"] in ("metric fit", "metric loss")}

    for better in ("slow fast", "fast fast", "wild slow", "fast slow --atol 100"):
        assert verdicts(better) == {True}
    for worse in ("fast slow", "slow wild", "wild wild"):
        assert verdicts(worse) == {False}
    assert cli("compare fast fast").status == 0
