"""One plan serves whole ranges of the rows and the lengths of scans and sorts."""

import pytest

from tests.support.sized import check_range

#: By name: declarations, a formula, and the bounds of the sizes.
SCANS = {
    "along": ("x: f32[$b, $n]", "y = cumsum(x, reverse=true)", {"b": (2, 20), "n": (2, 1500)}),
    "across": ("x: f32[2, $n, $b]", "y = cumprod(x * 0.1 + 1, axis=1)", {"b": (5, 40), "n": (17, 64)}),
    # With a short row, most parts are empty.
    "split": ("x: i64[$n]", "y = cumsum(x, exclusive=true)", {"n": (2, 70000)}),
}
SORTS = {
    "short": ("x: f16[$b, $n, 6]", "y, at = sort(x, axis=1, descending=true)", {"b": (2, 20), "n": (2, 64)}),
    "radix": ("x: i16[$b, $n]", "y, at = sort(x * 16383)", {"b": (2, 3), "n": (2, 20000)}),
    "many-parts": ("x: i8[$n]", "y, at = sort(x)", {"n": (300, 150000)}),
    # A short row is down to one tile before the last round.
    "top-k": ("x: f32[$n]; like: f32[$k]", "y, at = top_k(x, k=$k)", {"k": (2, 40), "n": (40, 40000)}),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_right_throughout_its_ranges(name, placement):
    declarations, formula, bounds = SCANS[name]
    check_range(declarations, formula, bounds=bounds, placement=placement)


@pytest.mark.parametrize("name", SORTS)
def test_a_sort_is_right_throughout_its_ranges(name, placement):
    declarations, formula, bounds = SORTS[name]
    check_range(declarations, formula, bounds=bounds, placement=placement, outputs="y at")
