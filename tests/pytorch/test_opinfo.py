"""A seeded sample of PyTorch's operator database. A wrong result or a crash fails these."""

import random
import re
from pathlib import Path

import pytest

from tests.support.opinfo import DTYPES, refusal

_PASSING, _, _OTHERS = (
    (Path(__file__).parents[2] / "docs" / "pytorch-coverage.md")
    .read_text("utf-8")
    .partition("## Entries that pass")[2]
    .partition("## The others")
)
PASSING = re.findall("`(.+?)`", _PASSING)


def test_the_page_lists_enough():
    assert len(PASSING) >= 400


@pytest.mark.parametrize("name", random.Random(0).sample(PASSING, 40))
def test_an_entry_passes_as_the_page_says(name):
    assert refusal(name, count=1, dtypes=DTYPES) is None


@pytest.mark.parametrize("name", random.Random(1).sample(PASSING, 6))
def test_an_entry_passes_with_run_time_sizes(name):
    assert refusal(name, count=1, dtypes=["f32"], dynamic=True) is None
