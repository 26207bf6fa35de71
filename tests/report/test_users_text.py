"""Names, labels and paths that could be taken for markup stay text."""

import csv
import json
import shlex
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from urllib.request import url2pathname

import pytest

from tests.support.commands import write

AWKWARD = "=1+1 </script><img src=x> [bold]:smile: {{7*7}} ../é &kernel=%41#+ \x1b[31m"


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


def test_names_stay_text_in_pages_and_addresses(cli, browser, awkward):
    def content(selector):
        return browser.each(selector, "element.textContent")

    cli("run s.yaml --sweep label=a/b,c#d?<i> --out", "o #%20'")
    browser.visit(Path("o #%20'/summary.html"))
    assert (content("h1"), content("td a"), content("img, i")) == ([AWKWARD], ["a/b", "c#d?<i>"], [])
    browser.visit(browser.each("td a", "element.href")[1])
    assert (content("aside h2"), content("#description"), content("img, i")) == ([AWKWARD], [AWKWARD], [])
    assert Path(shlex.split(content("#command")[0])[1]).is_file()

    browser.click("#graph .kernel")
    for address in (browser.evaluate("location.href"), *browser.each("#gaps a", "element.href")):
        assert parse_qs(urlsplit(address).fragment) == {"kernel": [AWKWARD]}
    for address in browser.each("nav a, aside a", "element.href"):
        assert Path(url2pathname(urlsplit(address).path)).is_file()
