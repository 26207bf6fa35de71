import math

import pytest
import yaml

from dynfuse.spec import read_value
from dynfuse.spec.yaml.writer import write_yaml
from tests.support.specs import load, refusal, with_operators

ROWS = [[index, index / 7] for index in range(1000)]
STYLES = {
    "flow": str(ROWS),
    "flow, with comments": "[\n" + "".join(f"      {row},  # [{row[0]}]\r\n" for row in ROWS) + "    ]",
    "rows": "".join(f"\n      - {row}" for row in ROWS),
    "block": "".join(f"\n      - - {a}\n        - {b}  # b\n" for a, b in ROWS),
    "mapping": None,
}


@pytest.mark.parametrize("style", STYLES)
def test_inline_values_may_be_written_in_any_style(style):
    text = "operators: [y = x]\ntensors:\n  y: {}\n  x:\n    dtype: f64\n    data:\n"
    text += f"      values: {STYLES[style]}"
    mapping = with_operators("y = x", tensors={"x": {"dtype": "f64", "data": {"values": ROWS}}})
    assert load(text if STYLES[style] else mapping).load("x").tolist() == ROWS


def test_a_mapping_is_copied():
    rows = [[1, 2]]
    spec = load(with_operators("y = x", x=rows))
    rows[0][0] = 9
    assert spec.definition.resolve().load("x").tolist() == [[1, 2]]


def test_an_error_inside_a_long_list_has_its_place():
    error = refusal("operators: [y = x]\ntensors:\n  x: {shape: [" + "1, " * 99 + "\n    1, -2]}")
    assert (error.location.line, error.location.column) == (4, 8)


def test_long_lists_are_written_for_any_reader_of_yaml():
    row = [1e-5, -1e22, 1.5e-7, -math.inf, math.inf, math.nan, 2**70, True, -0.0, "NaN", "-1e5", "$a"]
    data = {"values": [row] * 200, "after": 1}
    text = write_yaml(data)
    assert text.count("\n") <= 2
    assert repr(read_value(text)) == repr(yaml.load(text, yaml.CSafeLoader)) == repr(data)
