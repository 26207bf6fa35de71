import math

import numpy as np
import pytest

import dynfuse
from dynfuse.ops.random_numbers import philox_of_arrays
from tests.support.kernels import run_kernels, spec_of
from tests.support.specs import refusal, values, with_operators

COUNT = 200_000


def drawn(formula="y = random_uniform(0, shape=[$n])", size=8, **keys):
    return dynfuse.run_reference(with_operators(formula, params={"n": size}, **keys))["y"].astype(np.float64)


@pytest.mark.parametrize(
    ("counter", "key", "wanted"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_generator_gives_the_known_answers_of_philox(counter, key, wanted):
    words = philox_of_arrays([np.array([word], np.uint32) for word in counter], key)
    assert [word.item() for word in words] == wanted


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("uniform", lambda x: x), ("normal", np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2))],
)
def test_values_follow_their_distribution(name, distribution):
    shares = distribution(np.sort(drawn(f"y = random_{name}(0, shape=[$n])", COUNT)))
    assert shares[0] > 0 and shares[-1] < 1
    # Kolmogorov and Smirnov's statistic exceeds this once in a thousand.
    assert abs(shares - (np.arange(COUNT) + 0.5) / COUNT).max() < 1.95 / math.sqrt(COUNT)


def test_neighbours_steps_names_and_seeds_are_uncorrelated():
    first = drawn(size=COUNT)
    others = [
        np.roll(first, 1),
        drawn("y = random_uniform(1, shape=[$n])", COUNT),
        drawn("y = random_uniform(2 ** 32, shape=[$n])", COUNT),
        drawn("y = random_uniform(0, shape=[$n], name=z)", COUNT),
        drawn(size=COUNT, seed=1),
    ]
    correlations = np.corrcoef([first, *others])[np.triu_indices(len(others) + 1, 1)]
    assert abs(correlations).max() < 4 / math.sqrt(COUNT)


def test_values_depend_on_the_name_and_not_on_the_result_or_the_counters_dtype():
    named = with_operators(
        "t = random_uniform(cast(-1, to=i8), shape=[2, 4], name=y)", "y = reshape(t, shape=8)"
    )
    assert values(named)["y"] == drawn("y = random_uniform(-1, shape=[8])").tolist()


def test_equal_calls_under_other_names_are_not_merged(placement):
    block = {"inputs": ["x"], "operators": ["y = x - random_uniform(step, shape=[64])"], "output": "y"}
    spec = with_operators(
        "y = random_uniform(step, shape=[64]) + noisy(noisy(random_uniform(step, shape=[64])))",
        tensors={"step": {"dtype": "i64", "data": {"values": 5}}},
        blocks={"noisy": block},
    )
    got = dynfuse.compile(spec, **placement).run()["y"]
    assert got.all()
    np.testing.assert_array_equal(got, dynfuse.run_reference(spec)["y"])


def test_another_seed_meets_no_cached_plan():
    for seed in range(2):
        spec = with_operators(
            "y = random_uniform(step, shape=[8])",
            tensors={"step": {"dtype": "i64", "data": {"values": 5}}},
            seed=seed,
        )
        got = dynfuse.compile(spec, device="cpu").run()["y"]
        np.testing.assert_array_equal(got, dynfuse.run_reference(spec)["y"])


def test_noise_is_drawn_inside_the_kernel_that_uses_it():
    spec = spec_of("x: f32[64, 64]; step: i64[]", "y = x + 0.1 * random_normal(step, shape=x.shape)")
    assert len(run_kernels(spec)) == 1


def test_a_row_with_a_counter_of_its_own_is_drawn_as_if_it_were_alone():
    rows = drawn("y = random_uniform(7 - arange(stop=3), shape=[3, $n])")
    assert rows.tolist() == [drawn(f"y = random_uniform({each}, shape=[$n])").tolist() for each in (7, 6, 5)]


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y = random_uniform(x, shape=[3])", "needs integers"),
        ("y = random_uniform(0.5, shape=[3])", "i64 cannot hold the number 0.5"),
        ("y = random_normal(arange(stop=2), shape=[3])", "index of the first axis, but is shaped [2]"),
        ("y = random_normal(0)", "'shape' is required"),
        ("y = random_normal(0, shape=[2], key=1)", "unknown attribute 'key'"),
    ],
)
def test_refusals(formula, cause):
    assert cause in refusal(with_operators(formula)).cause
