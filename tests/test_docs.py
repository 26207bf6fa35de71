"""The manual says what the code does."""

import re
from pathlib import Path

import pytest

from tests.support import walkthrough

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_walkthrough_is_current():
    page = walkthrough.PAGE.read_text()
    assert re.findall(r"<!-- generated: (\w+) -->\n```", page) == list(walkthrough.EXCERPTS)
    assert page == walkthrough.regenerated(page), "run `python -m tests.support.walkthrough`"


def test_the_files_that_the_architecture_names_exist():
    files = [path for folder in ("runner", "tests") for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|cl))`", walkthrough.PAGE.read_text())
    assert named
    assert [name for name in named if not any(path.match(name) for path in files)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
