"""Long lists are read and written in bulk, which must not show in values, places or errors."""

import math
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dynfuse.spec import read_value
from dynfuse.spec.yaml import reader as yaml_reader
from dynfuse.spec.yaml.nodes import Origin, YamlNode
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
def test_inline_values_get_no_node_each(style, monkeypatch):
    made, make = [], YamlNode.__init__
    monkeypatch.setattr(YamlNode, "__init__", lambda *given: made.append(make(*given)))
    text = "operators: [y = x]\ntensors:\n  y: {}\n  x:\n    dtype: f64\n    data:\n"
    text += f"      values: {STYLES[style]}"
    mapping = with_operators("y = x", tensors={"x": {"dtype": "f64", "data": {"values": ROWS}}})
    assert load(text if STYLES[style] else mapping).load("x").tolist() == ROWS
    assert len(made) < 50


def test_a_mapping_is_copied():
    rows = [[1, 2]]
    spec = load(with_operators("y = x", x=rows))
    rows[0][0] = 9
    assert spec.definition.resolve().load("x").tolist() == [[1, 2]]


def test_an_error_inside_a_long_list_has_its_place():
    error = refusal("operators: [y = x]\ntensors:\n  x: {shape: [" + "1, " * 99 + "\n    1, -2]}")
    assert (error.location.line, error.location.column) == (4, 8)


def described(node):
    value = node.value
    if isinstance(value, dict):
        value = {key: described(child) for key, child in value.items()}
    elif isinstance(value, list):
        value = [described(child) for child in value]
    return (
        repr(node.plain()),
        value if isinstance(value, list | dict) else None,
        node.location,
        node.size,
        node.depth,
    )


def reading(text):
    root, fault = yaml_reader.read_yaml(text.encode(), Origin(None, Path()))
    return str(fault) if fault else described(root)


SPELLINGS = "1 -2 +3 010 0x1F 1.5 .5 5. 1e-5 1E5 .inf -.inf .nan nan NaN true null a.b 1_0 -+3"
SCALARS = st.sampled_from(SPELLINGS.split())
LISTS = st.lists(st.recursive(SCALARS, st.lists, max_leaves=6), min_size=1, max_size=6)
SETTINGS = [
    "a: @\nb: [1]",
    "{a: @, b: 2}",
    "a: &x @\nb: *x",
    "a: |\n @\nb: 1",
    "a: '@'",
    "# @\na: 1",
    "a:\n- é: @",
]
EDITS = ["", " ", "\n", "\r\n", ",", "]", "[", "-", "- ", " # c]\n", "#", "$p", ": ", "\t", "9" * 400, "'"]


@settings(max_examples=150, deadline=None)
@given(
    LISTS,
    st.sampled_from([True, False, None]),
    st.sampled_from(SETTINGS),
    st.sampled_from(EDITS),
    st.floats(0, 1),
)
@example(["1"] * 30, True, "a: @\nb: 1", ",", 0.99)
def test_any_text_reads_as_it_does_item_by_item(items, flow, setting, edit, where):
    written = yaml.dump(items * 12, default_flow_style=flow, width=60).replace("'", "")
    written = ("" if written[0] == "[" else "\n    ") + written.strip().replace("\n", "\n    ")
    position = int(where * len(written))
    text = setting.replace("@", written[:position] + edit + written[position:])
    with mock.patch.object(yaml_reader, "find_lists", lambda content: []):
        wanted = reading(text)
    assert reading(text) == wanted


def test_long_lists_are_written_for_any_reader_of_yaml():
    row = [1e-5, -1e22, 1.5e-7, -math.inf, math.inf, math.nan, 2**70, True, -0.0, "NaN", "-1e5", "$a"]
    data = {"values": [row] * 100, "after": 1}
    text = write_yaml(data)
    assert text.count("\n") <= 2
    assert repr(read_value(text)) == repr(yaml.load(text, yaml.CSafeLoader)) == repr(data)
