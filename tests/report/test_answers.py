"""What a page says first, in a browser: failures, time, gaps, memory, steps and a sweep's winner."""

import csv
import shlex
import textwrap
from datetime import datetime
from pathlib import Path

import pytest

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.experiments.store.report_reader import read_report
from dynfuse.report.pages import report_page
from dynfuse.report.rows import Row
from dynfuse.report.summary import summary_page
from dynfuse.report.text import duration
from tests.support.commands import DOUBLE, report_in, write
from tests.support.kernels import spec_of
from tests.support.reports import gpu_report
from tests.support.specs import SPECS


def top(browser, selector):
    return browser.rectangles(selector)[0]["top"]


def test_a_failed_check_comes_first_with_its_element_and_operator(browser, visit):
    report = visit("failed")
    assert top(browser, "#failures") < top(browser, "#time") < top(browser, "#gaps") < top(browser, "#graph")
    assert browser.texts("#failures dt")[0] == "reference y"
    assert "elements miss; the worst, at [" in browser.texts("#failures dd")[0]
    assert browser.texts("#first-operator") == ["Operator grown (exp), in kernel y"]
    assert (report["departure"]["tensor"], report["departure"]["operator"]) == ("y", "grown")
    assert browser.texts("#graph .failed[aria-current] > b") == browser.texts("#inspector h2") == ["y"]


def test_the_page_has_its_date_and_a_command_that_repeats_the_run(cli, browser, visit, run_folder):
    report = visit("small")
    (date,) = browser.each("time", "element.dateTime")
    written = (run_folder("small") / "report.json").stat().st_mtime
    assert datetime.fromisoformat(date).timestamp() == pytest.approx(written, abs=600)
    program, *arguments = shlex.split(*browser.texts("#command"))
    again = cli("run --json", *arguments).json
    assert (program, again["outputs"]) == ("dynfuse-run", report["outputs"])
    assert browser.evaluate("performance.getEntriesByType('resource')") == []


def test_the_roofline_has_every_kernel_even_one_with_no_arithmetic(browser, visit):
    kernels = visit("small")["kernels"]
    running = [position for position, kernel in enumerate(kernels) if kernel["stage"] == "run"]
    assert browser.each("#roofline .point", "Number(element.dataset.kernel)") == running
    (frame,), points = browser.rectangles("#roofline"), browser.rectangles("#roofline .point")
    assert all(
        frame[low] < each[low] and each[high] < frame[high]
        for each in points
        for low, high in [("left", "right"), ("top", "bottom")]
    )
    leftmost = running[points.index(min(points, key=lambda point: point["left"]))]
    assert (kernels[leftmost]["name"], kernels[leftmost]["flops"]) == ("turned", 0)


def test_a_gpu_page_ranks_gaps_by_each_kernels_own_limit_and_allows_for_overlap(browser, tmp_path):
    spec = spec_of(
        "a: f16[4096, 4096]; b: f32[1024, 1024]; c: f32[8]",
        *["product = a @ a", "plain = b @ b", "tiny = exp(c)"],
        outputs="product plain tiny",
    )
    report, sources = gpu_report(
        spec, lambda kernel: {"product": 200, "plain": 100, "tiny": 4}[kernel.name], 280
    )
    (tmp_path / "report.html").write_text(report_page(report, sources), encoding="utf-8")
    browser.visit(tmp_path / "report.html")
    # 2 * 4096^3 FLOPs at 800 TFLOP/s take 171.8 us, and 2 * 1024^3 at 60 take 35.8.
    assert browser.texts("#least b") == ["208 µs"]
    assert browser.texts("#gaps a") == ["plain", "product", "tiny"]
    assert browser.texts("#gaps .why b") == ["36%", "86%", "<1%"]
    # The gaps are 64.2, 28.2 and 4 us, but the run has only 72.4 us to lose.
    assert browser.texts("#gaps td.number b") == ["48.2 µs", "21.2 µs", "3.00 µs"]
    causes = browser.texts("#gaps .why small")
    assert "f32 arithmetic" in causes[0] and "f16 tensor cores" in causes[1] and "than a launch" in causes[2]
    assert "304 µs" in browser.texts("#overlap")[0] and "CUDA graph" in browser.texts("#overlap")[0]


@pytest.mark.parametrize(
    ("tensor", "formula", "time_us", "limit"),
    [
        ("a: f32[1024, 1024]", "y = a @ a", 30, "f32 arithmetic"),
        ("a: f32[1024, 1024]", "y = a @ a", 40, None),
        ("a: f32[32768, 32768]", "y = -a", 2000, "memory bandwidth"),
        ("a: f32[1024, 1024]", "y = -a", 2, None),  # A cache can explain this one.
    ],
)
def test_a_limit_that_a_kernel_exceeds_was_measured_too_low(
    browser, tmp_path, tensor, formula, time_us, limit
):
    page = report_page(*gpu_report(spec_of(tensor, formula), lambda kernel: time_us, time_us))
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    browser.visit(tmp_path / "report.html")
    notices = browser.texts("#too-low")
    assert [f"limit for {limit} was measured too low" in each for each in notices] == [True] * bool(limit)


def test_a_setting_is_compared_with_the_winner_even_where_that_lost(browser, tmp_path):
    (tmp_path / "s.yaml").write_text(textwrap.dedent(DOUBLE) + "sweep: {n: [1, 2], factor: [3, 4]}")
    times = {(1, 3): 10, (1, 4): 90, (2, 3): 40, (2, 4): 10}
    rows = [
        Row(job, gpu_report(job.resolve(), lambda kernel: 1, times[tuple(job.point.values())])[0], None)
        for job in jobs_of(tmp_path / "s.yaml", Overrides())
    ]
    (tmp_path / "summary.html").write_text(summary_page(rows, tmp_path), encoding="utf-8")
    browser.visit(tmp_path / "summary.html")
    # Nine times as long in one comparison, and a quarter in the other.
    assert (
        browser.texts(".setting dd")[1]
        == "3 wins 1 of 2 comparisons; 4 takes 1.50\N{MULTIPLICATION SIGN} as long"
    )


def test_each_temporary_is_a_bar_over_its_kernels_and_the_peak_lists_what_is_alive(browser, visit):
    report = visit("network")
    assert sum(browser.each(".kind", "Number(element.dataset.bytes)")) == sum(report["memory"].values())
    assert "packed and prepared weights" in browser.texts(".kind summary > :first-child")

    temporaries = {each["name"]: each for each in report["buffers"] if each["lifetime"] == "temporary"}
    running = [position for position, kernel in enumerate(report["kernels"]) if kernel["stage"] == "run"]
    (frame,) = browser.rectangles("#pool .canvas")
    names = browser.each(".booking", "element.title.split(':')[0]")
    spans = {
        name: [
            running[0] + round((bar[side] - frame["left"]) / frame["width"] * len(running)) - end
            for end, side in enumerate(["left", "right"])
        ]
        for name, bar in zip(names, browser.rectangles(".booking"), strict=True)
    }
    assert spans == {name: each["span"] for name, each in temporaries.items()}

    def alive(position):
        return {name for name, (first, last) in spans.items() if first <= position <= last}

    peak = max(running, key=lambda position: sum(temporaries[name]["bytes"] for name in alive(position)))
    assert browser.each("#peak a", "element.title") == [report["kernels"][peak]["name"]]
    assert set(browser.each("#peak td[title]", "element.title")) == alive(peak)
    slots = [f"slot {temporaries[name]['slot']}" for name in browser.each("#peak td[title]", "element.title")]
    assert browser.texts("#peak .slot-name") == slots
    assert set(slots) <= {label.split(":")[0] for label in browser.texts(".slots .y-axis span")}


def test_a_loop_shows_its_pace_its_text_its_picture_and_its_states(browser, visit):
    report = visit("loop")
    shown = browser.texts("#first-step b") + browser.texts("#later-steps b")
    assert shown == [duration(report["steps"][key]) for key in ("first_us", "median_us")]
    assert sum(steps for steps, _ in report["timing"]["step_batches"]) == 26
    assert browser.texts(".prose") == ["abcdefghijklmnopqrstuvwxyz"]
    assert browser.each(".shown img", "element.naturalWidth") == [8]
    assert sum(browser.each(".kind", "Number(element.dataset.bytes)")) == sum(report["memory"].values())
    browser.click(".kind summary")
    assert {"code", "heat"} <= set(browser.texts(".kind[open] td[title]"))


def test_the_later_steps_are_charted_by_batch(browser, run_folder, tmp_path):
    report = read_report(run_folder("loop") / "report.json")
    timing = report.timing.model_copy(update={"step_batches": [(1, 900), (5, 10), (20, 20)]})
    sources = dict.fromkeys((kernel.source_file for kernel in report.kernels), "")
    page = tmp_path / "report.html"
    page.write_text(report_page(report.model_copy(update={"timing": timing}), sources), encoding="utf-8")
    browser.visit(page)
    early, late = browser.rectangles("#pace .bars > span > span")
    assert [late[side] / early[side] for side in ("width", "height")] == pytest.approx([4, 2], 0.02)
    assert browser.texts("#pace .ends span") == ["step 2", "step 26"]


def test_a_sweep_marks_its_best_and_its_failures_and_sorts(browser, visit, run_folder):
    visit("sweep")
    with (run_folder("sweep") / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    best = min((row for row in rows if row["status"] == "passed"), key=lambda row: float(row["median_us"]))
    assert browser.texts(".winner a") == [f"rows={best['rows']} most=1"]
    assert browser.texts("tbody.best a") == [best["rows"], "1"]
    ratios = [float(row["median_us"]) / float(best["median_us"]) for row in rows if row["median_us"]]
    assert [float(each[:-1].replace(",", "")) for each in browser.texts(".ratio b")] == pytest.approx(
        ratios, 0.01
    )
    assert browser.texts("tbody:is(.failed, .error) .problem") == [
        row["problem"] for row in rows if row["problem"]
    ]
    assert len(set(browser.each("tbody", "getComputedStyle(element).backgroundColor"))) == 3

    def column(position):
        cells = f"tr:first-child > td:nth-child({position + 1})"
        return browser.each(cells, "element.dataset.value ?? element.textContent")

    browser.click("th:nth-child(1) button")
    assert column(0)[::2] == ["-1", "8", "512", "4096"]
    assert "greater than or equal to 0" in browser.texts("tbody")[0]
    for is_descending in (False, True):
        browser.click("th:nth-child(4) button")
        times = [float(each) for each in column(3)[:6]]
        assert (times, column(3)[6:]) == (sorted(times, reverse=is_descending), ["", ""])


def test_each_run_of_a_sweep_links_back(browser, visit, run_folder):
    visit("sweep")
    summary = (run_folder("sweep") / "summary.html").as_uri()
    pages = set(browser.each("tbody a", "element.href"))
    assert len(pages) == 6
    for page in pages:
        browser.visit(page)
        assert browser.each("nav a", "element.href") == [summary]


def test_specs_without_a_sweep_are_listed_but_not_ranked(cli, browser):
    write("a.yaml", DOUBLE)
    write("b.yaml", DOUBLE, "sweep: {n: [1, 2]}")
    cli("run a.yaml b.yaml missing.yaml --out o")
    browser.visit(Path("o/summary.html"))
    assert (browser.texts("h2"), len(browser.texts(".ratio"))) == (["b", "Other specs"], 2)
    assert browser.texts("section:last-child .badge") == ["passed", "error"]
    browser.visit(Path("o/a/report.html"))
    assert browser.each("nav a", "element.getAttribute('href')") == ["../summary.html"]


@pytest.mark.parametrize("spec", ["refuse-loop", "number-empty-sum", "stage-constant-work", "state-buckets"])
def test_unusual_runs_have_pages_without_faults(cli, browser, spec):
    cli("run --out o", SPECS / "regression" / f"{spec}.yaml")
    browser.visit(Path("o/report.html"))
    assert browser.texts("h1 .badge") == ["passed"] and browser.texts("nav") == []
    assert len(browser.texts("#graph [aria-current]")) == bool(report_in("o")["kernels"])
