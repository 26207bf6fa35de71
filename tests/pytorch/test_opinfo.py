"""A seeded sample of PyTorch's operator database. A wrong result or a crash fails these."""

import random
import re
from pathlib import Path

import pytest

from tests.support.opinfo import DTYPES, gradient_refusal, refusal

_PAGE = (Path(__file__).parents[2] / "docs" / "pytorch-coverage.md").read_text("utf-8")
PASSING, WITH_GRADIENTS = (
    re.findall("`(.+?)`", _PAGE.partition(heading)[2].partition("#")[0])
    for heading in ("Entries that pass", "Entries with right gradients")
)


def test_the_page_lists_enough():
    assert len(PASSING) >= 400
    assert len(WITH_GRADIENTS) >= 350


@pytest.mark.parametrize("name", random.Random(0).sample(PASSING, 40))
def test_an_entry_passes_as_the_page_says(name):
    assert refusal(name, count=1, dtypes=DTYPES) is None


@pytest.mark.parametrize("name", random.Random(1).sample(PASSING, 6))
def test_an_entry_passes_with_run_time_sizes(name):
    assert refusal(name, count=1, dtypes=["f32"], dynamic=True) is None


@pytest.mark.parametrize("name", random.Random(2).sample(WITH_GRADIENTS, 8))
def test_an_entry_s_gradients_are_right(name):
    assert gradient_refusal(name, count=1) is None


@pytest.mark.parametrize("name", ["median", "cumprod"])
def test_a_gradient_that_gathers_by_what_its_own_kernel_reduces(name):
    assert gradient_refusal(name) is None
