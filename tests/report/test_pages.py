import csv
import json
from pathlib import Path

import pytest

from tests.support.browser import open_browser, visit
from tests.support.commands import report_in, write
from tests.support.specs import SPECS

AWKWARD = "=1+1 </script><img src=x> [bold]:smile: {{7*7}} ../é \x1b[31m"


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def awkward(cli):
    """A spec in which every name and label could be taken for markup."""
    spec = {
        "name": AWKWARD,
        "description": AWKWARD,
        "params": {"label": AWKWARD},
        "tensors": {"x": {"data": {"values": [1]}}, AWKWARD: {}},
        "operators": [{"op": "neg", "inputs": ["x"], "output": AWKWARD}],
        "expect": {"tensors": {AWKWARD: {"values": [5]}}},
    }
    return write("s.yaml", json.dumps(spec))


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
    return browser.execute_script(script, selector)


def charted(browser, chart):
    return browser.execute_script(f"return Chart.getChart('{chart}').data.datasets.map((each) => each.data)")


def test_a_report_draws_the_plan(cli, browser):
    cli("run --out o --set layers=1", SPECS / "examples" / "transformer.yaml")
    report = report_in("o")
    running = [kernel for kernel in report["kernels"] if kernel["stage"] == "run"]
    visit(browser, Path("o/report.html"))
    assert len(texts(browser, "#graph .group")) == len(running)
    assert {"rms_norm", "attention", "silu"} <= set(texts(browser, "#graph .operator text"))
    assert charted(browser, "times") == [[kernel["time_us"] for kernel in running]]
    kernels, roof = charted(browser, "roofline")
    assert len(kernels) == len(running)
    assert roof[-1]["y"] == report["device"]["ceilings"]["f32_flops"]
    temporaries, pool, _ = charted(browser, "memory")
    assert 0 < max(temporaries) <= pool[0]

    browser.find_elements("css selector", "#graph .group")[1].click()
    assert running[1]["boundaries"][0] in texts(browser, "#details dd")
    browser.find_element("css selector", "#details button").click()
    assert texts(browser, ".kernel[open] pre") == [Path("o", running[1]["source_file"]).read_text()]
    browser.find_element("id", "show-prepare").click()
    assert len(texts(browser, "#graph .group")) == len(report["kernels"])
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_the_theme_follows_the_system_and_the_button(cli, browser, awkward):
    def background():
        return browser.execute_script("return getComputedStyle(document.body).backgroundColor")

    cli("run s.yaml --out o")
    visit(browser, Path("o/report.html"), "dark")
    assert background() == "rgb(20, 23, 28)"
    browser.find_element("id", "theme").click()
    assert background() == "rgb(255, 255, 255)"


@pytest.mark.parametrize("spec", ["refuse-loop", "number-empty-sum", "stage-constant-work"])
def test_unusual_runs_have_pages_without_faults(cli, browser, spec):
    cli("run --out o", SPECS / "regression" / f"{spec}.yaml")
    visit(browser, Path("o/report.html"))
    assert (texts(browser, "h1 .badge"), browser.get_log("browser")) == (["passed"], [])


def test_names_stay_text_in_pages(cli, browser, awkward):
    cli("run s.yaml --out o --sweep label=a/b,c#d")
    visit(browser, Path("o/summary.html"))
    assert (texts(browser, "h1"), len(charted(browser, "times")[0])) == ([AWKWARD], 2)
    assert texts(browser, "img") == []
    browser.find_elements("css selector", "td a")[1].click()
    assert texts(browser, "#details h3") == texts(browser, "header p")[:1] == [AWKWARD]
    assert (texts(browser, "img"), browser.get_log("browser")) == ([], [])


def test_names_stay_text_in_the_terminal_csv_and_paths(cli, awkward):
    for command in (
        "run s.yaml",
        "run s.yaml --sweep label=-1,-x --out o",
        "explain s.yaml --source",
        "compare o o",
    ):
        done = cli(command)
        assert done.err == ""
        assert "\x1b" not in done.out
        assert AWKWARD.replace("\x1b", "\\x1b") in done.out
    with Path("o/summary.csv").open(newline="", encoding="utf-8") as file:
        cells = [(row["name"], row["label"]) for row in csv.DictReader(file)]
    assert cells == [(f"'{AWKWARD}", "-1"), (f"'{AWKWARD}", "'-x")]
    assert {len(path.parts) for path in Path().rglob("report.json")} == {4}


def test_of_a_long_plan_a_part_is_drawn_and_the_rest_can_be_reached(cli, browser):
    write(
        "s.yaml",
        """
        tensors: {x: {shape: [4], data: {fill: 1}}, y: {}}
        blocks: {step: {inputs: [h], operators: [y = h + x], output: y}}
        operators: ["y = step(-x, repeat=130)"]
        """,
    )
    cli("run s.yaml --no-fuse --out o")
    visit(browser, Path("o/report.html"))
    assert (len(texts(browser, "#graph .group")), texts(browser, "#graph p")[0][:23]) == (
        120,
        "Kernels 1 to 120 of 131",
    )
    browser.execute_script("showInGraph(running.at(-1))")
    assert texts(browser, "#graph .selected > text")[0].startswith("y · ")
