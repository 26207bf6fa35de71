import math

import pytest
from pydantic import ValidationError

from dynfuse.ops import OPERATORS


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("conv2d", {"layout": "NCHW", "padding": "Same"}, {"layout": "nchw", "padding": "same"}),
        ("conv2d", {"stride": 2.0, "padding": 1}, {"stride": [2], "padding": [1]}),
        ("conv2d", {"weight_layout": None}, {}),
        ("gelu", {"approximate": None}, {}),
        ("cast", {"to": "Float32"}, {"to": "f32"}),
        ("sum", {"axis": 1, "keepdims": "yes"}, {"axis": [1], "keepdims": True}),
        ("softmax", {"log": "OFF"}, {}),
        ("attention", {"causal": "on"}, {"causal": True}),
        ("attention", {"causal": False}, {}),
        ("clamp", {"min": "-inf"}, {"min": -math.inf}),
    ],
)
def test_spellings_of_one_operator_are_equal(name, written, meant):
    assert {OPERATORS[name](**written)} == {OPERATORS[name](**meant)}


def test_an_integer_keeps_all_its_bits():
    assert OPERATORS["clamp"](max=2**63 - 1).max == 2**63 - 1


@pytest.mark.parametrize(
    ("name", "attributes", "culprit"),
    [
        ("relu", {"alpha": 1}, "alpha"),
        ("concat", {}, "axis"),
        ("concat", {"axis": True}, "axis"),
        ("concat", {"axis": 1.5}, "axis"),
        ("conv2d", {"stride": 0}, "stride"),
        ("conv2d", {"padding": "full"}, "padding"),
        ("conv2d", {"padding": [1, -1]}, "padding"),
        ("conv2d", {"layout": "chwn"}, "layout"),
        ("layer_norm", {"eps": -1}, "eps"),
        ("softmax", {"beta": "nan"}, "beta"),
        ("clamp", {"min": "low"}, "min"),
        ("pad", {"pads": [1, 1]}, "pads"),
        ("attention", {"causal": "maybe"}, "causal"),
    ],
)
def test_a_bad_attribute_is_named(name, attributes, culprit):
    with pytest.raises(ValidationError) as refusal:
        OPERATORS[name](**attributes)
    assert {error["loc"][0] for error in refusal.value.errors()} == {culprit}
