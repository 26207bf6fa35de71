"""A result that is made of plain numbers alone takes the dtype of its reader, as a number does."""

import numpy as np
import pytest

import dynfuse
from tests.support.kernels import run_kernels, spec_of
from tests.support.specs import load, refusal, values


def spec(dtype, *operators, x=(1, 0), **tensors):
    declared = {"x": {"dtype": dtype, "data": {"values": list(x)}}, "y": {"memory": "core"}}
    return {"tensors": declared | tensors, "operators": list(operators)}


@pytest.mark.parametrize(
    ("dtype", "formula", "wanted"),
    [
        ("f64", "where(x > 0, 0.1, 0.2) + x", [1.1, 0.2]),
        ("f64", "x + where(x > 0, 1, 2) / 3", [1 + 1 / 3, 2 / 3]),
        ("f64", "x + where(x > 1, 0.1, where(x > 0, 0.2, 0.3))[::-1]", [1.3, 0.2]),
        ("f64", "x * 0 + broadcast(0.1, shape=[2])", [0.1, 0.1]),
        ("f16", "where(x > 0, 0.5, 0.25) + x", [1.5, 0.25]),
        ("u8", "x + where(x > 0, 200, 7)", [201, 7]),
        ("i64", "x + where(x > 0, 2**40, 2**24 + 1)", [2**40 + 1, 2**24 + 1]),
        ("i32", "x + 2 * where(x > 0, -1, 1)", [-1, 2]),
        ("f32", "gather(x, where(x > 0, 1, 0))", [0, 1]),
        ("f64", "cast(where(x > 0, 0.1, 0.2), to=f64)", [0.1, 0.2]),
        ("i64", "cast(where(x > 0, 2**24 + 1, -1), to=i64)", [2**24 + 1, -1]),
        ("i32", "cast(where(x > 0, 1.5, -2.5), to=i32)", [1, -2]),
    ],
)
def test_the_reader_gives_the_dtype(dtype, formula, wanted):
    source = spec(dtype, f"y = {formula}")
    assert load(source).graph.tensors["y"].dtype == dtype
    assert values(source)["y"] == dynfuse.compile(source).run()["y"].tolist() == wanted


def test_each_reader_has_its_own():
    source = spec("f64", "t = where(x > 0, 0.1, 0.2)", "y = t + x", "z = t + cast(x, to=f16)", t={}, z={})
    results = dynfuse.compile(source).run()
    for name, wanted in {"t": np.float32([0.1, 0.2]), "y": [1.1, 0.2], "z": np.float16([1.1, 0.2])}.items():
        np.testing.assert_array_equal(results[name], wanted, strict=True)


@pytest.mark.parametrize("dtype", ["f64", "i8"])
def test_a_declaration_gives_the_dtype(dtype):
    source = spec("f32", "y = where(x > 0, 1, -1)", y={"dtype": dtype})
    np.testing.assert_array_equal(
        dynfuse.compile(source).run()["y"], np.array([1, -1], f"{dtype[0]}{int(dtype[1:]) // 8}"), strict=True
    )


def test_a_state_gives_the_dtype_of_its_next_value():
    state = {"dtype": "i32", "shape": [2], "memory": "auxiliary", "next": "n"}
    graph = load(spec("f32", "n = where(x > 0, 1, -1)", "y = s + 1", s=state)).graph
    assert graph.tensors[graph.states["s"]].dtype == "i32"


@pytest.mark.parametrize("is_constant", [False, True])
def test_beside_f16_the_numbers_keep_the_range_of_f32(is_constant):
    flags = {"dtype": "bool", "constant": is_constant, "data": {"values": [True, False]}}
    source = spec("f16", "y = x * where(c, 2**-30, 2**20)", x=[2**15, 2**-10], c=flags)
    assert values(source)["y"] == dynfuse.compile(source).run()["y"].tolist() == [2**-15, 2**10]


@pytest.mark.parametrize("choice", ["where(x > 0, 300, 0)", "where(x > 0, 0.5, 0)", "-where(x > 0, 1, 0)"])
def test_an_integer_that_cannot_hold_the_numbers_is_refused(choice):
    assert "must share a dtype" in refusal(spec("u8", f"y = x + {choice}")).cause


def test_a_tensor_among_the_choices_keeps_its_dtype():
    formula = "y = x + where(x > 0, cast(x, to=f32), 0.1)"
    assert "must share a dtype" in refusal(spec("f64", formula)).cause


def test_the_choice_is_computed_once():
    source = spec_of("x: f64[64]", "y = where(x > 0, 0.1, 0.2) * x")
    assert [each.operator.name for each in source.graph.operations] == ["gt", "where", "mul"]
    assert len(run_kernels(source)) == 1
