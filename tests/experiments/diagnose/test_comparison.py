import json
from pathlib import Path

import pytest

from tests.support.commands import DOUBLE, report_in, write


@pytest.fixture
def compare(cli):
    def both(first, second, flags=""):
        write("s.yaml", DOUBLE)
        for folder, arguments in (("a", first), ("b", second)):
            assert cli(f"run s.yaml --keep scaled --out {folder} {arguments}").status == 0
        return cli(f"compare a b {flags}")

    return both


def test_what_differs_is_listed(compare):
    done = compare("", "--no-fuse --target portable --set factor=2.0000005", "--json")
    changes = {
        change["name"]: (change["first"], change["second"]) for change in done.json["runs"][0]["changes"]
    }
    assert done.status == 0
    assert changes["factor"] == ("2", "2.0000005")
    assert changes["options.fuse"] == ("true", "false")
    assert changes["target"] == ("cpu", "portable")
    assert changes["in the run stage"] == ("1", "2")


@pytest.mark.parametrize(
    ("second", "flags", "status", "said"),
    [
        ("", "", 0, "output scaled: equal"),
        ("--set factor=2.1", "", 1, "3 of 3 elements miss"),
        ("--set factor=2.1", "--rtol 0.1", 0, "of what is allowed"),
        ("--set n=4", "", 1, "the shape is [4], but should be [3]"),
        ("--no-save", "", 0, "output scaled: equal"),
        ("--no-save --set factor=3", "", 1, "the bits differ"),
    ],
)
def test_outputs(compare, second, flags, status, said):
    done = compare("", second, flags)
    assert (done.status, said in done.out) == (status, True)


def set_samples(**samples_by_folder):
    for folder, samples in samples_by_folder.items():
        report = report_in(folder) | {"timing": {"median_us": samples[1], "samples_us": samples}}
        Path(folder, "report.json").write_text(json.dumps(report))


def test_a_slowdown_within_the_spread_passes(cli, compare):
    compare("", "")
    set_samples(a=[90, 100, 140], b=[135, 150, 160])
    done = cli("compare a b --max-slowdown 10%")
    assert (done.status, "of at most 1.1, but within the spread" in done.out) == (0, True)


def test_slowdown(cli, compare):
    compare("", "")
    set_samples(a=[90, 100, 110], b=[115, 120, 130])
    limits = ("1.25", "25%", "1.1", "10%", "fast")
    assert [cli("compare a b --max-slowdown", limit).status for limit in limits] == [0, 0, 1, 1, 2]
    out = cli("compare a b").out
    assert "120 µs (115 µs to 130 µs over 3 samples)" in out
    assert "takes 1.20 times as long\n" in out


def test_sweeps_are_matched_point_by_point(cli, compare):
    done = compare("--sweep factor=1,2", "--sweep factor=3,2,1", "--json")
    assert (done.status, done.json["only_in_second"]) == (0, ["factor=3"])
    assert [run["label"] for run in done.json["runs"]] == ["factor=1", "factor=2"]
    backwards = cli("compare b a")
    assert (backwards.status, "factor=3 is missing" in backwards.out) == (1, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no finished run"),
        ('{"format": 1, "na', "not a report"),
        ('{"format": 3}', "format"),
        ("[1]", "not a report"),
        ('{"format": 1}', "name"),
    ],
)
def test_what_is_no_run_is_refused(cli, content, cause):
    write("a/notes.txt" if content is None else "a/report.json", content or "")
    done = cli("compare a a")
    assert (done.status, cause in done.err) == (2, True)
