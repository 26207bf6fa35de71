import pytest

from dynfuse.graph.model import Stage
from tests.support.specs import load, refusal, values, with_operators

BLOCKS = {
    "scale": {
        "inputs": ["x"],
        "params": {"by": None, "shift": "$by + $index"},
        "tensors": {"w": {"shape": [], "constant": True, "data": {"fill": "$by"}}},
        "operators": ["y = h + $shift", "h = x * w"],
        "output": "y",
    },
    "twice": {"inputs": ["x"], "operators": ["h = scale(x, by=1)", "y = scale(h, by=2)"], "output": "y"},
    "both": {"inputs": ["a", "b"], "operators": ["s = a + b + shared"], "output": ["s", "a"]},
    "relu": {"inputs": "x", "operators": ["y = x + 100"], "output": "y"},
}


def spec(*operators, **keys):
    return with_operators(*operators, x=[1], blocks=BLOCKS, **keys)


def test_locals_are_named_after_the_result():
    assert load(spec("y = scale(scale(x, by=2), by=3)")).graph.constants == ("y/scale.1/w", "y/w")
    assert load(spec("y = scale(x, by=2, repeat=2)")).graph.constants == ("y/0/w", "y/1/w")
    assert load(spec("y = twice(x)")).graph.constants == ("y/h/w", "y/y/w")


@pytest.mark.parametrize(("repeat", "wanted"), [(0, 1), (1, 4), (3, 26)])
def test_repeat_chains_and_counts(repeat, wanted):
    call = {"op": "Scale", "inputs": ["x"], "output": "y", "by": 2, "repeat": repeat}
    assert values(spec(call)) == {"y": [wanted]}


def test_locals_can_be_read_kept_and_declared_from_outside():
    tensors = {"t/w": {"constant": True, "data": {"values": 10}}, "t/h": {"shape": [1]}}
    outputs = values(spec('y = "t/h" + "t/y"', "t = scale(x, by=2)", tensors=tensors), keep=["t/y"])
    assert outputs == {"y": [22], "t/h": [10], "t/y": [12]}


def test_numbers_as_inputs_outer_names_and_an_input_as_a_result():
    assert values(spec("y, z = both(x, 2)", "shared = x * 5"), keep=["z"]) == {"y": [8], "z": [1]}


def test_a_block_hides_an_operator():
    assert values(spec("y = relu(x)")) == {"y": [101]}


def test_a_stage_on_a_call_holds_for_the_whole_block():
    graph = load(
        spec("y = twice(c, stage=run)", tensors={"c": {"constant": True, "data": {"values": 1}}})
    ).graph
    assert {operation.stage for operation in graph.operations} == {Stage.RUN}


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y = scale(x)", "the param 'by' has no default"),
        ("y = scale(x, by=1, shfit=2)", "did you mean 'shift'?"),
        ("y = scale(x, x, by=1)", "takes the inputs [x], but got 2"),
        ("y = both(x, x)", "gives [s, a], but the call assigns 1"),
        ("y = scale(x, by=1, repeat=-1)", "repeat"),
        ("y = scale(x > 0, by=1)", "(in block 'scale', called for 'y')"),
        ("y = scale(y, by=1)", "cycle"),
        ("y, z = both(x, x)", "unknown tensor 'shared'"),
    ],
)
def test_bad_calls(formula, cause):
    assert cause in refusal(spec(formula)).cause


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"operators": ["y = f(x)"]}, "cycle: f -> f"),
        ({"params": {"g": "f"}, "operators": ["y = $g(x)"]}, "or in a cycle"),
        ({"params": {"repeat": 1}}, "reserved"),
        ({"operators": ["x = x + 1"]}, "its input 'x'"),
        ({"outputs": "y"}, "did you mean 'output'?"),
    ],
)
def test_bad_blocks(block, cause):
    blocks = {"f": {"inputs": ["x"], "output": "y", **block}}
    assert cause in refusal(with_operators("y = f(x)", blocks=blocks)).cause
