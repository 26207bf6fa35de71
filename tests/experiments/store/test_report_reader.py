import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from dynfuse.experiments.records import schema_text
from dynfuse.experiments.store.report_reader import read_report

RELEASES = Path(__file__).parents[2] / "release"
REPORTS = sorted(path.relative_to(RELEASES).as_posix() for path in RELEASES.rglob("report.json"))


def assert_holds(read, stored):
    """Keys may have been added at any depth, and tilings have other words."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "configuration"}:
            assert_holds(read[key], stored[key])
        assert len(read.get("configuration", ())) == len(stored.get("configuration", ()))
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize("name", REPORTS)
def test_a_released_report_is_read_whole_as_a_current_one(name):
    read = read_report(RELEASES / name).model_dump(mode="json")
    jsonschema.validate(read, json.loads(schema_text()))
    assert_holds(read, json.loads((RELEASES / name).read_text()))


def test_the_tilings_of_format_1_get_the_current_words_in_both_plans():
    report = read_report(RELEASES / "0.1.0-320afcd" / "decoder" / "report.json")
    for plan in (report, report.first_step):
        assert plan.kernels[0].configuration.keys() == {"threads_per_row", "rows_per_group", "splits"}
    assert report.kernels[0].configuration == {"threads_per_row": 8, "rows_per_group": 16, "splits": 1}


@pytest.mark.parametrize("release", ["0.1.0", "0.1.0-320afcd"])
def test_compare_matches_the_kernels_of_format_1_with_new_ones(cli, tmp_path, release):
    shutil.copytree(RELEASES / release, tmp_path, dirs_exist_ok=True)
    kernels = cli("run run/spec.lock.yaml --target portable --out again --json").json["kernels"]
    (run,) = cli("compare run again --json").json["runs"]
    assert [change for change in run["changes"] if change["section"] == "kernels"] == []
    assert list(run["kernel_times"]) == [kernel["name"] for kernel in kernels]
