import itertools
import operator
import random

import hypothesis
import hypothesis.strategies as strategies
import numpy as np
import pytest

import dynfuse
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import UndecidedError, equal, maximum, minimum
from dynfuse.ops import OPERATORS, as_tuple
from dynfuse.spec.language.constant_expressions import FUNCTIONS, evaluate
from dynfuse.spec.language.syntax import parse_expression
from dynfuse.tracing.specs import finish
from dynfuse.tracing.symbols import size_symbol
from dynfuse.tracing.trace import Trace
from tests.support.operator_cases import GROUPS, sample

N, M = size_symbol("$n"), size_symbol("$m")


def worth(size, **params):
    return evaluate(parse_expression(str(size)), params)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_shape_rule_gives_symbolic_sizes_their_plain_values(is_mixed):
    rng, seen = random.Random(0), set()
    for case in itertools.chain(*GROUPS.values()):
        arrays = [np.asarray(x, None if isinstance(x, np.ndarray) else "f4") for x in case.inputs]
        if (key := (case.operator, *(x.shape for x in arrays), str(case.attributes))) in seen:
            continue
        seen.add(key)
        operator, params = OPERATORS[case.operator](**case.attributes), {}

        def symbol(size, params=params):
            if is_mixed and rng.random() < 0.5:
                return size
            params[name := f"s{len(params)}"] = size
            return size_symbol(f"${name}")

        plain = [
            None if given is None else Tensor("", x.shape, DType(x.dtype.name))
            for given, x in zip(case.inputs, arrays, strict=True)
        ]
        symbolic = [x and Tensor("", tuple(map(symbol, x.shape)), x.dtype) for x in plain]
        if case.operator in ("gather_nd", "scatter_nd"):
            # The length of a row of indices decides the result's rank.
            symbolic[1] = plain[1]
        if case.operator == "squeeze":
            # So do the sizes of the axes that it may drop.
            shape, sizes = plain[0].shape, list(symbolic[0].shape)
            for axis in operator.axis or range(len(shape)):
                sizes[axis] = shape[axis]
            symbolic = [Tensor("", tuple(sizes), plain[0].dtype)]
        got = [tuple(worth(size, **params) for size in y.shape) for y in as_tuple(operator.infer(*symbolic))]
        assert got == [y.shape for y in as_tuple(operator.infer(*plain))], str(case)
    assert {key[0] for key in seen} == OPERATORS.keys() - {"grad"}


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_of_symbolic_bounds_is_as_long_as_pythons(step):
    kind = OPERATORS["slice"]
    for start, stop in itertools.product([None, M, -M, 2, -3], repeat=2):
        operator = kind.model_construct(starts=(start,), ends=(stop,), steps=(step,))
        (size,) = operator.infer(Tensor("", (N,), DType.F32)).shape
        for n, m in itertools.product([0, 1, 4], [0, 1, 5]):
            assert worth(size, n=n, m=m) == len(range(n)[worth(start, m=m) : worth(stop, m=m) : step])


def test_what_signs_and_divisibility_settle_is_plain():
    assert (N * M * 6 // (M * 2), (2 * N + 4) % 2, maximum(N, N + M), N + 1 - N) == (3 * N, 0, N + M, 1)
    assert (N < 0, N + 1 > 0, bool(N + 1)) == (False, True, True)
    with pytest.raises(UndecidedError):
        bool(N > 1)


def arithmetic(seed, shape):
    """A spec of random integer arithmetic on the sizes of its input."""
    rng, trace = random.Random(seed), Trace()
    x, dtype = trace.input("x", shape, DType.F32), rng.choice([DType.I64, DType.I64, DType.I32, DType.U8])
    values = [trace.cast(trace.numbers(size), dtype) for size in (*x.shape, 0, 1, 2, -3, 2**30)]
    for _ in range(8):
        a, b, c = rng.choices([*values, *values[:2], *values[-2:]], k=3)
        name = rng.choice(
            [
                "add",
                "sub",
                "mul",
                "minimum",
                "maximum",
                "trunc_div",
                "mod",
                "fmod",
                "eq",
                "lt",
                "le",
                "gt",
                "ge",
            ]
        )
        if name in ("trunc_div", "mod", "fmod"):
            b = trace.call("where", trace.call("eq", b, 0), 3, b)
        y = trace.call(name, a, b)
        values.append(trace.call("where", y, a, c) if y.dtype is DType.BOOL else y)
    return finish(trace, {"y": trace.call("concat", *(trace.reshape(y, [1]) for y in values), axis=0)}).spec()


def test_symbolic_arithmetic_agrees_with_plain():
    for seed in range(30):
        general = arithmetic(seed, ["n", "m"])
        for x in ({"x": sample(1, 1)}, {"x": sample(7, 300)}):
            wanted = dynfuse.run_reference(arithmetic(seed, x["x"].shape), x)["y"]
            np.testing.assert_array_equal(dynfuse.run_reference(general, x)["y"], wanted, str(seed))


def test_a_trace_needs_no_model_and_refuses_what_no_size_would_fit():
    trace = Trace()
    x = trace.input("x", ["batch", 3, 4], DType.F32)
    rows = trace.reshape(x, [-1, 4])
    assert rows.shape == (x.shape[0] * 3, 4)
    with pytest.raises(dynfuse.SpecError, match=r"cannot broadcast shapes \[x.shape\[0\], 3, 4\] and \[5\]"):
        trace.call("add", x, trace.numbers([1] * 5, DType.F32))
    spec = finish(trace, {"y": trace.call("mul", rows, rows.shape[0])}).spec()
    y = dynfuse.run_reference(spec, {"x": sample(2, 3, 4)})["y"]
    np.testing.assert_array_equal(y, sample(2, 3, 4).reshape(6, 4) * 6, strict=True)


_FUNCTIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "lt", "le")},
    **{"floor_div": operator.floordiv, "eq": equal, "minimum": minimum, "maximum": maximum},
}


@hypothesis.seed(0)
@hypothesis.settings(deadline=None, database=None)
@hypothesis.given(strategies.randoms(use_true_random=False))
def test_a_simplified_formula_has_the_value_of_the_arithmetic(random):
    sizes = {name: random.randrange(6) for name in "ab"}
    pairs = [(size_symbol(name), size) for name, size in sizes.items()] + [
        (each, each) for each in (-2, 1, 3)
    ]
    for _ in range(8):
        function, symbolic = random.choice(list(_FUNCTIONS.items()))
        (a, a_value), (b, b_value) = random.choices(pairs, k=2)
        if b_value or function not in ("floor_div", "mod"):
            pairs.append((symbolic(a, b), FUNCTIONS[function](a_value, b_value)))
    for formula, value in pairs:
        assert eval(str(formula), dict(FUNCTIONS), sizes) == value
