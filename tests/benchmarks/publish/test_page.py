from xml.etree import ElementTree

import pytest

from benchmarks.publish.page import publish, tables
from benchmarks.results import Peers, Results, Run
from benchmarks.rows.table import select
from dynfuse.errors import SpecError


def timed(time_us):
    return Run(
        machine="card",
        time_us=time_us,
        peers=Peers(device="card", times={"a": 300, "b": 200}),
    )


def test_merged_runs_keep_the_newest_and_only_a_whole_group_has_a_mean(tmp_path):
    results = Results(rows={row.name: {"tuned": timed(100)} for row in select(["main"])})
    results.merge(Results(rows={"chain": {"tuned": timed(400), "default": timed(50)}}))
    results.write(tmp_path / "results.json")
    results = Results.read(tmp_path / "results.json")
    assert results.mean_ratio(select(["main"]), "default") is None
    results.merge(Results(rows={"chain": {"tuned": timed(200)}}))
    assert results.mean_ratio(select(["main"]), "tuned") == pytest.approx(2 ** (15 / 16))
    assert results.rows["chain"]["default"].ratio == 4


def test_the_parts_of_a_kind_count_once():
    times = {"scan_rows": 25, "scan_columns": 200, "scan_long": 200, "variance": 25}
    results = Results(rows={name: {"default": timed(time)} for name, time in times.items()})
    assert results.mean_ratio(select(["scan", "variance"]), "default") == pytest.approx((2 * 8) ** 0.5)
    names = [line.split(" | ")[0] for line in tables(results)["everyday"].splitlines()[2:]]
    assert names == ["| scan_rows", "| scan_columns", "| scan_long", "| *scan*", "| variance"]


def test_only_the_marked_parts_of_the_page_change(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(
        "Before\n<!-- begin main -->\nold\n<!-- end main -->\n<!-- begin cpu --><!-- end cpu -->\nAfter\n"
    )
    results = Results(rows={"chain": {"tuned": timed(160), "default": Run(machine="card", error="wrong")}})
    for _ in range(2):
        publish(results, page)
    assert page.read_text(encoding="utf-8").splitlines() == [
        "Before",
        "<!-- begin main -->",
        "| row | best peer | peer, µs | tuned, µs | ratio | default, µs | ratio |",
        "| --- | --- | --: | --: | --: | --: | --: |",
        "| chain | b | 200 | 160 | 1.25 | failed |  |",
        "<!-- end main -->",
        "<!-- begin cpu -->",
        "Not measured.",
        "<!-- end cpu -->",
        "After",
    ]
    assert "1.25" in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()

    page.write_text("<!-- begin main -->\nProse that must not be lost.")
    with pytest.raises(SpecError, match="end main --> is missing"):
        publish(results, page)
