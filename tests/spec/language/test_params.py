import pytest

from dynfuse.ir.dtypes import DType
from dynfuse.spec import UnboundError
from dynfuse.spec.data.sources import Promised
from tests.support.specs import load, refusal, values, with_operators

BATCHED = """
    params: {batch: null, twice: $batch * 2}
    tensors:
      a: {shape: [$batch, 2], dtype: f32}
      b: {shape: [$batch], dtype: f32}
      y: {shape: [$twice]}
    operators:
      - y = reshape(a + b[:, None], shape=[-1])
"""


def promised(**shapes):
    return {name: Promised(shape, DType.F32) for name, shape in shapes.items()}


def test_a_param_is_a_value_in_expressions_and_text_in_text():
    spec = load(
        """
        name: run-$a costs $5
        params: {a: -3, b: $a + 5, bits: 16, fuse: no, sizes: [1, 2], act: relu}
        options: {fuse: $fuse}
        tensors:
          x$bits: {shape: [$a ** 2, $b * 2, "$sizes[1]", 2 + 1], dtype: f$bits, data: {fill: -inf}}
          y: {}
        operators:
          - y = $act("x${bits}")
        """
    )
    assert (spec.name, spec.options.fuse) == ("run--3 costs $5", False)
    assert (spec.graph.tensors["y"].shape, spec.graph.tensors["y"].dtype) == ((9, 4, 2, 3), DType.F16)


@pytest.mark.parametrize("order", [("sizes", "key"), ("key", "sizes")])
def test_a_param_may_stand_in_a_key_of_another(order):
    defaults = {"sizes": {"$key": 3}, "key": "rows"}
    spec = load(with_operators("y = x", params={name: defaults[name] for name in order}))
    assert spec.params["sizes"] == {"rows": 3}


def test_the_caller_overrides_defaults_and_derived_params_follow():
    spec = with_operators("y = x * $b ** 2", params={"b": "$a + 1", "a": 1})
    assert values(spec, {"a": 2}) == {"y": [9, 18, 27]}


@pytest.mark.parametrize(
    ("defaults", "given", "cause"),
    [
        ({"width": 1}, {"widht": 2}, "unknown param 'widht'; did you mean 'width'?"),
        ({"a": None, "b": "$a"}, {}, "the param 'a' has no default"),
        ({"a": "$b", "b": "$a"}, {}, "cycle"),
        ({"a": "5 $"}, {}, "write '$$'"),
        ({"a b": 1}, {}, "cannot name a param"),
    ],
)
def test_refusals(defaults, given, cause):
    assert cause in refusal(with_operators("y = x", params=defaults), given).cause


def test_dimensions_come_from_bound_arrays():
    spec = load(BATCHED, bound=promised(a=(5, 2), b=(5,)))
    assert spec.given_params == {"batch": 5}
    assert spec.graph.tensors["y"].shape == (10,)
    assert isinstance(refusal(BATCHED), UnboundError)


@pytest.mark.parametrize(
    ("params", "shapes", "cause"),
    [
        ({}, {"a": (5, 2), "b": (4,)}, "makes the param 'batch' 4, but 'a' makes it 5"),
        ({"batch": 3}, {"a": (5, 2)}, "but it was set to 3"),
        ({}, {"a": (5,)}, "rank 2"),
        ({}, {"a": (5, 3)}, "its shape is [5, 2], but its data's is [5, 3]"),
        ({}, {"a": (5, 2), "bb": (5,)}, "unknown input 'bb'; did you mean 'b'?"),
        ({}, {"a": (5, 2), "y": (10,)}, "an operator writes it"),
    ],
)
def test_arrays_that_do_not_fit(params, shapes, cause):
    assert cause in refusal(BATCHED, params, bound=promised(**shapes)).cause
