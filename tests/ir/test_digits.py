"""Inverses and coverage against brute force."""

import math
import random

import numpy as np

from dynfuse.ir.digits import ignored_digits, invert, is_onto
from dynfuse.ir.index import flatten, unflatten, variable
from tests.support.indices import evaluated, grid


def random_view(draw):
    """An offset over `i` that permutes, flips and ignores axes, and now and then does something else."""
    shape = tuple(draw.choice([1, 2, 3, 4, 6]) for _ in range(draw.randint(1, 4)))
    extent = math.prod(shape)
    axes = draw.sample(list(zip(unflatten(variable("i", extent), shape), shape, strict=True)), len(shape))
    axes = [(size - 1 - index if draw.random() < 0.3 else index, size) for index, size in axes]
    axes = axes[: draw.choice([None, None, -1])]
    index = flatten([index for index, _ in axes], tuple(size for _, size in axes))
    others = [
        index + 1,
        index * 2,
        index // 2,
        index % 5,
        index % 4 * 6 + index // 4,
        index + variable("i", extent),
    ]
    is_plain = draw.random() < 0.6
    return index if is_plain else draw.choice(others), extent, is_plain


def test_an_inverse_finds_every_position_once():
    draw = random.Random(0)
    for _ in range(2000):
        index, extent, is_plain = random_view(draw)
        values = evaluated(index, grid({"i": extent}))
        count = index.high + 1
        repeats = max(extent // count, 1)
        inverse = invert(index, extent, variable("value", count), variable("spare", repeats))
        assert inverse is not None or not is_plain, index
        if inverse is not None:
            points = grid({"value": count, "spare": repeats})
            positions = evaluated(inverse, points)
            assert sorted(positions) == list(range(extent)), index
            np.testing.assert_array_equal(values[positions], points["value"], str(index))


def test_an_index_repeats_along_the_digits_that_it_ignores():
    draw = random.Random(2)
    for _ in range(2000):
        index, extent, is_plain = random_view(draw)
        values = evaluated(index, grid({"i": extent}))
        ignored = ignored_digits(index, "i", extent)
        for unit, base in ignored:
            assert not np.ptp(values.reshape(-1, base, unit), axis=1).any(), index
        assert math.prod(base for _, base in ignored) * len(set(values)) == extent or not is_plain, index


def test_an_index_that_is_onto_skips_no_value():
    draw = random.Random(1)
    for _ in range(1000):
        index, extent, is_plain = random_view(draw)
        index += variable("j", 3) * (index.high + draw.choice([1] if is_plain else [0, 1, 2]))
        assert is_onto(index) or not is_plain, index
        if is_onto(index):
            assert set(evaluated(index, grid({"i": extent, "j": 3}))) == set(range(index.high + 1)), index
