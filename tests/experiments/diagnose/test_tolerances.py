import numpy as np
import pytest
from numpy import inf, nan

from dynfuse.experiments.diagnose.tolerances import compare_arrays, default_rtols
from dynfuse.spec.language.sections import Tolerance
from tests.support.specs import load


@pytest.mark.parametrize(
    ("got", "wanted", "given", "passes"),
    [
        ([nan, inf, -inf, 0.0], [nan, inf, -inf, -0.0], {}, True),
        ([nan], [1.0], {"atol": 1e300}, False),
        ([1.0], [nan], {"atol": 1e300}, False),
        ([1e308], [inf], {"rtol": 10}, False),
        ([inf], [1e308], {"rtol": 10}, False),
        ([-inf], [inf], {}, False),
        ([3.5], [2.0], {"rtol": 0.5, "atol": 0.5}, True),
        ([3.51], [2.0], {"rtol": 0.5, "atol": 0.5}, False),
        ([1.0], [2.0], {"rtol": 0.5, "atol": 0}, True),
        ([2.0], [1.0], {"rtol": 0.5, "atol": 0}, False),
        # The finite values' root mean square is 5, so atol is 0.5.
        ([0.49, 0, 0, 10, inf, nan], [0.0, 0, 0, 10, inf, nan], {"rtol": 0.1}, True),
        ([0.51, 0, 0, 10, inf, nan], [0.0, 0, 0, 10, inf, nan], {"rtol": 0.1}, False),
        ([1.001e200], [1e200], {}, False),
        ([1.0001e-200], [1e-200], {}, True),
        ([2**62 + 1], [2**62], {}, False),
        ([1001], [1000], {"rtol": 0.5}, False),
        ([1001], [1000], {"atol": 1}, True),
        ([2**63 - 1], [-(2**63)], {"atol": 1}, False),
        ([True, False], [True, True], {}, False),
        ([1, 2, 3, 0], [1, 2, 3, 4], {"max_mismatch": 0.25}, True),
        ([1, 2, 0, 0], [1, 2, 3, 4], {"max_mismatch": 0.25}, False),
        ([[1.0]], [1.0], {}, False),
        ([], [], {}, True),
        (1.0, 2.0, {}, False),
    ],
)
def test_the_rule(got, wanted, given, passes):
    assert compare_arrays(np.array(got), np.array(wanted), Tolerance(**given), 1e-4).passed is passes


def test_the_worst_element_is_found_in_a_large_array():
    wanted = np.ones((1000, 700), np.float32)
    got = wanted.copy()
    got[0, 1], got[999, 3], got[500, 0] = 2, 5, 3
    detail = compare_arrays(got, wanted, Tolerance(), 1e-4).detail
    assert detail.startswith("3 of 700,000 elements miss; the worst, at [999, 3], is 5.0 but should be 1.0")


@pytest.mark.parametrize(("tf32", "product"), [(False, 1e-4), (True, 1e-2)])
def test_the_default_follows_the_narrowest_float_upstream(tf32, product):
    spec = load("""
        tensors:
          x: {shape: [2, 2], dtype: f64, data: {fill: 1}}
          <<: {wide: {}, back: {}, brain: {}, label: {}, counted: {}, product: {}}
        operators:
          - wide = x @ x
          - single = cast(x, to=f32)
          - back = cast(cast(x, to=f16), to=f64)
          - brain = back + cast(cast(x, to=bf16), to=f64)
          - label = argmax(back)
          - counted = cast(label, to=f32)
          - product = relu(single @ single)
    """)
    wanted = {"wide": 1e-9, "single": 1e-4, "back": 1e-2, "brain": 5e-2, "label": 0, "counted": 1e-2}
    assert default_rtols(spec.graph, tf32).items() >= {**wanted, "product": product}.items()


def test_only_a_product_of_two_fp8_operands_has_narrow_sums():
    spec = load("""
        tensors:
          q: {shape: [16, 32], dtype: u8, data: {fill: 1}}
          x: {shape: [16, 32], dtype: f32, data: {fill: 1}}
          <<: {both: {}, weights: {}, integers: {}}
        operators:
          - floats = dequantize(q, 0.5, format=e4m3, to=f32)
          - whole = dequantize(q, 0.5, to=f32)
          - both = linear(floats, floats)
          - weights = linear(x, floats)
          - integers = linear(whole, whole)
    """)
    assert (
        default_rtols(spec.graph, False).items() >= {"both": 1e-2, "weights": 1e-4, "integers": 1e-4}.items()
    )
