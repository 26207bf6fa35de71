import math

import numpy as np
import pytest

from tests.support.specs import load, refusal, values, with_operators

CUBE = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "expression",
    [
        *["x", "+x", "-x ** 2", "2 ** -x", "2 ** 3 ** 0 * x", "x - 1 - 2", "24 / (x + 1) / 2", "x // 5 % 3"],
        "(x > 3) & ~(x >= 9) | (x == 0) ^ (x != 1)",
        *["x[:, :, :3] @ x", "x * x.shape[-1] + 7 // 2 + 1e-1 * 0x10 + 1_0"],
        *["x[1]", "x[-1, -1, -1]", "x[:, 1:9:2, None]", "x[..., ::-1]", "x[None, ..., None]", "x[:, 2:0:-1]"],
        *[
            "x[:, 5:]",
            "x[:, -9::-1]",
            "x[..., 3::-9]",
            "x[0][1:][::2]",
            "x[:]",
            "x[1, ..., 1 + 1,]",
            "x[:, ::]",
        ],
    ],
)
def test_a_formula_means_what_it_does_in_numpy(expression):
    wanted = eval(expression, {"x": CUBE})
    spec = with_operators(f"y = {expression}", x=CUBE.tolist())
    assert load(spec).graph.tensors["y"].shape == wanted.shape
    np.testing.assert_allclose(np.reshape(values(spec)["y"], wanted.shape), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        *["x[i]", "x[:, i]", "x[..., i]", "x[n]", "x[:, n - 1]", "x[i[0]][n]", "x[::-1, i, 1:3]", "x[1, i]"],
        *["x[None, i, None]", "x[:, i, -1]", "x[0, :, i]", "x[0, :, n]", "x[i, :, 0]", "x[:, 0, None, i]"],
        *["x[:, 0, ..., i]", "x[:, i[:0]]", "x[:0, i]"],
    ],
)
def test_a_tensor_indexes_as_it_does_in_numpy(expression):
    indices = {"i": np.array([[1, 0, -1, 1, -2]]), "n": np.array(1)}
    wanted = eval(expression, {"x": CUBE, **indices})
    tensors = {name: {"dtype": "i32", "data": {"values": each.tolist()}} for name, each in indices.items()}
    spec = with_operators(f"y = {expression}", x=CUBE.tolist(), tensors=tensors)
    assert load(spec).graph.tensors["y"].shape == wanted.shape
    assert values(spec)["y"] == wanted.tolist()


@pytest.mark.parametrize(
    ("entry", "inputs"),
    [
        ("y = layer_norm(x, bias=b)", ("x", None, "b")),
        ("y = layer_norm(x, bias=-b, eps=0, scale='b')", ("x", "b", "y/neg.1")),
        ("y = layer_norm(x, scale=b, bias=None)", ("x", "b")),
        ("y = sub(b=x, a=b)", ("b", "x")),
        ({"op": "layer_norm", "inputs": ["x"], "bias": "b", "output": "y"}, ("x", None, "b")),
        ({"op": "layer_norm", "inputs": ["x"], "bias": None, "output": "y"}, ("x",)),
    ],
)
def test_an_input_may_be_given_by_keyword(entry, inputs):
    assert load(with_operators("b = x * 2", entry)).graph.operations[-1].inputs == inputs


def test_a_keyword_input_may_be_a_number_or_local_to_a_block():
    block = {"inputs": ["x", "b"], "operators": ["y = layer_norm(x, bias=b, eps=0)"], "output": "y"}
    spec = with_operators("y = shifted(x, 10) + shifted(x, x)", x=[1, 3], blocks={"shifted": block})
    assert values(spec) == {"y": [9, 15]}


def test_a_block_that_hides_an_operator_takes_its_keywords_as_params():
    block = {"inputs": ["x"], "params": {"bias": 0}, "operators": ["y = x + $bias"], "output": "y"}
    assert values(with_operators("y = linear(x, bias=5)", blocks={"linear": block})) == {"y": [6, 7, 8]}


def test_bit_operators_are_bitwise_on_integers():
    spec = with_operators("i = cast(x, to=i32)", "y = ~i & 6 | 8 ^ 1")
    assert values(spec)["y"] == [~i & 6 | 8 ^ 1 for i in (1, 2, 3)]


def test_functions_of_numbers_are_folded():
    spec = with_operators("y = softmax(x / sqrt(4), beta=1 / sqrt($d))", params={"d": 16})
    divide, softmax = load(spec).graph.operations
    assert (divide.inputs[1].value, softmax.operator.beta) == (2, 0.25)


def test_a_number_is_converted_to_a_dtype():
    spec = with_operators("y = x[: i64(f32(f32(0.7) * 10)) - 5] * u8(-253) + f16(2049) + i8(300.5)")
    assert values(spec) == {"y": [2178, 2181]}


def test_any_word_or_quoted_text_names_a_tensor():
    spec = with_operators('"a.0" = x + 1', "lambda = 'a.0' * 2", "f16 = lambda", "y = cast(f16, to=f16)")
    assert values(spec) == {"y": [4, 6, 8]}


def test_text_among_a_mappings_inputs_is_a_tensor_first_and_else_a_number():
    spec = with_operators(
        {"op": "add", "inputs": ["x", "2 * 5"], "output": "7"},
        {"op": "add", "inputs": ["7", 7], "output": "t"},
        {"op": "maximum", "inputs": ["t", "-inf"], "output": "y"},
    )
    assert values(spec) == {"y": [18, 19, 20]}


def test_entries_come_in_any_order_even_when_they_read_shapes():
    spec = with_operators(
        "y = reshape(b, shape=[1] + a.shape)", "b = a * c", "a, c = split(x, parts=2)", x=[1, 2, 3, 4]
    )
    assert values(spec) == {"y": [[3, 8]]}


def test_operation_names_are_readable_and_unique():
    spec = with_operators("t = exp(relu(x) + relu(-x), name=y)", "y = t")
    names = [operation.name for operation in load(spec).graph.operations]
    assert names == ["t/relu.1", "t/neg.1", "t/relu.2", "t/add.1", "y", "y#2"]


def test_materialize_keeps_a_tensor_auxiliary_and_keep_returns_it():
    spec = with_operators("t = x + 1", "y = t * t", tensors={"t": {"materialize": True}})
    assert (load(spec).graph.outputs, load(spec).graph.materialized) == (("y",), {"t"})
    assert values(spec, keep=["t"]) == {"y": [4, 9, 16], "t": [2, 3, 4]}
    assert "is an input" in refusal(spec, keep=["x"]).cause


def test_special_numbers():
    assert values(with_operators("y = where(x > 1, inf, -inf)"))["y"] == [-math.inf, math.inf, math.inf]


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y = 1 < x < 3", "cannot be chained"),
        ("y = x and x", "use &"),
        ("y = conv.weight", "in quotes"),
        ("y = sum(axis=0, x)", "inputs must come before"),
        ("y = sum(x, axis=0, axis=0)", "duplicate attribute"),
        ("y = reshape(x, [3])", "attributes are given by name"),
        ("y = sum(x, axis=x + 1)", "not a tensor"),
        ("y = x[x]", "an index tensor must be integers, but 'x' is f32"),
        ("y = x[x > 1]", "to choose by a mask, use where"),
        ("y = x[None][argmax(x), argmax(x)]", "use gather_nd"),
        ("y = x[argmax(x) :]", "a slice's bound must be a number"),
        ("y = x * x.shape[argmax(x)]", "a list's index must be a number"),
        ("y = x[[0, 1]]", "not the list [0, 1]"),
        ("y = x[width]", "the param is written $width"),
        ("y = x[:width]", "the param is written $width"),
        ("y = layer_norm(x, x, scale=x)", "the input 'scale' is given twice"),
        ("y = linear(x, bias=x)", "the input 'w' is required"),
        ("y = layer_norm(x, bais=x + 1)", "unknown input 'bais'; did you mean 'bias'?"),
        ("y = layer_norm(x, bias=b)", "unknown tensor 'b'"),
        ("y = layer_norm(x, bias=[1, 2])", "an input is a tensor or a number"),
        ("y = x[3]", "index 3 is out of range"),
        ("y = x[0, 0]", "too many indices"),
        ("y = x[::0]", "step cannot be 0"),
        ("y = x[0.5]", "whole number"),
        ("y = x * x.shape[1]", "out of range"),
        ("y = x * (1 / 0)", "division by zero"),
        ("y = x * (-8) ** 0.5", "not defined"),
        ("y = x * width", "the param is written $width"),
        ("y = x * $widht", "did you mean 'width'?"),
        ("y = y + x", "cycle"),
        ("y, z = x", "gives 1 result"),
        ("y = __import__('os')", "unknown operator"),
        ("relu(x)", "name = expression"),
    ],
)
def test_refusals(formula, cause):
    assert cause in refusal(with_operators(formula, params={"width": 2})).cause


def test_a_cycle_is_named_in_the_order_of_its_needs():
    error = refusal("tensors: {y: {}}\noperators:\n- y = a\n- a = b\n- b = c\n- c = a")
    assert (error.cause.rpartition(": ")[2], error.location.line) == ("a -> b -> c -> a", 4)


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("2 * pi", 2 * math.pi),
        ("clamp(x, min=pi)", math.pi),
        ("clamp(-9 * x, min=-pi / 2)", -math.pi / 2),
        ("$turn * x", 2 * math.pi),
        ("$pi * pi", 3 * math.pi),
        ("atan2(0, -1) * log2(8) * log10(100)", 6 * math.pi),
    ],
)
def test_pi_is_a_number(expression, wanted):
    spec = with_operators(f"y = {expression}", x=1.0, params={"turn": "2 * pi", "pi": 3})
    assert values(spec)["y"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    "spec",
    [
        with_operators("y = x * pi", tensors={"pi": {"data": {"values": 2}}}),
        with_operators("y = x * pi", "pi = 2"),
        with_operators({"op": "add", "inputs": ["x", "pi"], "output": "y"}, "pi = x"),
        with_operators(
            "y = f(x)", blocks={"f": {"inputs": ["pi"], "operators": ["z = 2 * pi"], "output": "z"}}
        ),
    ],
)
def test_a_tensor_hides_pi(spec):
    assert values(spec)["y"] == [2, 4, 6]


@pytest.mark.parametrize("name", ["stack", "std", "full", "log2", "dropout"])
def test_a_block_hides_an_everyday_word(name):
    block = {"inputs": ["a"], "params": {"by": 2}, "operators": ["b = a * $by"], "output": "b"}
    spec = with_operators(f"y = {name}(x, by=3) + {name}(8)", blocks={name: block})
    assert values(spec)["y"] == [19, 22, 25]


@pytest.mark.parametrize("dtype", ["f16", "f64", "i8"])
def test_full_takes_the_dtype_of_its_reader_unless_it_has_one(dtype):
    def spec(attributes):
        return with_operators(f"y = cast(x, to={dtype}) + full(shape=x.shape, value=2{attributes})")

    assert values(spec(""))["y"] == [3, 4, 5]
    assert "must share a dtype" in refusal(spec(", dtype=f32")).cause
