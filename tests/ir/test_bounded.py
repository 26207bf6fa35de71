"""Numbers and indices with run-time sizes agree with plain ones, at every size of their ranges."""

import itertools
import math
import operator
import random

import pytest

from dynfuse.ir.bounded import (
    OpenSizeError,
    Question,
    Substitution,
    at_most,
    gcd,
    highest,
    is_multiple,
    lowest,
    run_time_size,
)
from dynfuse.ir.index import Minimum, Quotient, Remainder, Variable, flatten, least, unflatten, variable
from dynfuse.ir.ranges import Ranges, range_around
from dynfuse.ir.sizes import maximum, minimum
from dynfuse.pipeline.stored_sizes import SizeTable, restored_sizes

A, B = run_time_size("a", 2, 9), run_time_size("b", 5, 12)
EVERY_SIZE = [{"a": a, "b": b} for a in range(2, 10) for b in range(5, 13)]
FUNCTIONS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum] * 3,
    lambda x, y: math.floor(x * 0.7) + math.ceil(y / 3),
    lambda x, _: abs(x),
    operator.lt,
    operator.ge,
]


def formula(draw, depth):
    """A function of the two sizes."""
    if not depth:
        leaf = draw.choice(["a", "a", "b", "b", 1, 2, 3, 4, 8, -1, -6])
        return lambda sizes: sizes.get(leaf, leaf)
    function, left, right = (
        draw.choice(FUNCTIONS),
        formula(draw, depth - 1),
        formula(draw, draw.randrange(depth)),
    )
    return lambda sizes: function(left(sizes), right(sizes))


def test_a_number_has_the_value_of_its_formula_within_its_bounds_and_survives_storing():
    draw, checked = random.Random(0), 0
    for _ in range(600):
        function = formula(draw, draw.randint(1, 4))
        try:
            number = function({"a": A, "b": B})
        except (OpenSizeError, ZeroDivisionError):
            continue
        checked += 1
        for sizes in EVERY_SIZE:
            assert lowest(number) <= Substitution(sizes)(number) == function(sizes) <= highest(number), number
        table = SizeTable()
        if (position := table.add(number)) is not number:
            assert restored_sizes(table.rows)[-1 - position] is number
    assert checked > 300


def test_what_is_certain_of_sizes():
    assert ((A + 1) // 2 + 1) // 2 == (A + 3) // 4 == -(-A // 4)
    assert (6 * A * B + 3 * B) // (2 * A + 1) == 3 * B
    assert at_most(2 * (B // 2), B) and at_most(minimum(A, 7), A) and not at_most(A, B)
    assert is_multiple(B - B % 4, 4) and not is_multiple(B, 2)
    assert gcd(12 * A * B, 8 * B) == 4 * B and gcd(3 * A + 3, (A + 1) * B) == A + 1


@pytest.mark.parametrize("ask", [lambda: A < B, lambda: bool(A % 2), lambda: range(A), lambda: float(B)])
def test_an_open_question_is_never_guessed(ask):
    with pytest.raises(OpenSizeError):
        ask()


def value_of(index, real, variables):
    def atom(each):
        match each:
            case Variable():
                return variables[each.name]
            case Minimum():
                return min(value_of(each.left, real, variables), value_of(each.right, real, variables))
        operand = value_of(each.operand, real, variables)
        assert operand >= 0 and isinstance(each, Quotient | Remainder)
        return operand // real(each.divisor) if isinstance(each, Quotient) else operand % real(each.modulus)

    value = real(index.constant) + sum(real(weight) * atom(each) for each, weight in index.summands)
    assert real(index.low) <= value <= real(index.high)
    return value


def test_an_index_has_the_value_of_its_formula():
    draw, extents = random.Random(1), [A, B, A + 1, 2 * B, A * B, (B + 1) // 2, 3, 4]
    for _ in range(150):
        own = draw.choices(extents, k=2)
        steps = [(draw.choice(extents), draw.choice(extents), draw.randrange(6)) for _ in range(3)]

        def computed(i, j, size, smaller):
            for one, other, kind in steps:  # noqa: B023
                one, other = size(one), size(other)
                moved = [
                    i * one + j,
                    one - 1 - i,
                    i // one,
                    (i - other) % one,
                    smaller(i, one),
                    i + j * other,
                ]
                i, j = moved[kind], i % other
            return i

        index = computed(variable("i", own[0]), variable("j", own[1]), lambda size: size, least)
        for real in map(Substitution, draw.sample(EVERY_SIZE, 5)):
            for i, j in itertools.product(*({0, draw.randrange(real(x)), real(x) - 1} for x in own)):
                assert value_of(index, real, {"i": i, "j": j}) == computed(i, j, real, min), index


def test_a_reshape_that_merges_sizes_is_undone():
    shape = A, B + 3, 8
    at = tuple(map(variable, "ijk", shape))
    merged = unflatten(flatten(at, shape), (A * (B + 3), 8))
    assert unflatten(flatten(merged, (A * (B + 3), 8)), shape) == at


def test_lengths_up_to_8192_have_8_ranges():
    assert len({range_around(length) for length in range(1, 8193)}) == 8
    ends = [range_around(length, [16, 4, 100]) for length in (0, 1, 4, 5, 100, 101, 300)]
    assert ends == [(0, 0), (1, 1), (2, 4), (5, 16), (17, 100), (101, 256), (257, 1024)]


@pytest.mark.parametrize(
    ("question", "number", "most_ranges"),
    [
        (Question.IS_NEGATIVE, lambda a, b: a - 40, 2),
        (Question.IS_ZERO, lambda a, b: a % 4, 6),
        (Question.IS_ZERO, lambda a, b: a - 30, 3),
        (Question.IS_NEGATIVE, lambda a, b: a * b - 900, 48),
        (Question.VALUE, lambda a, b: a, 48),
    ],
)
def test_narrowing_settles_its_question_and_keeps_the_real_sizes(question, number, most_ranges):
    found = set()
    for a in range(17, 65):
        ranges = Ranges.around({"a": a, "b": 20}, {})
        narrower = ranges.narrowed(OpenSizeError(question, number(**ranges.sizes)))
        assert not question.is_open_for(number(**narrower.sizes))
        assert {name: narrower.real(size) for name, size in narrower.sizes.items()} == {"a": a, "b": 20}
        found.add(tuple(narrower.sizes.values()))
    assert len(found) <= most_ranges
