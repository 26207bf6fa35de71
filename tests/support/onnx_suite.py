"""Runs ONNX's node tests: `python -m tests.support.onnx_suite > docs/onnx-coverage.md`."""

import re
import warnings
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from dynfuse import SpecError
from dynfuse.onnx import Backend

_PAGE = """\
# ONNX coverage

<!-- Generated: python -m tests.support.onnx_suite > docs/onnx-coverage.md -->

Of the {total:,} node tests in onnx {version}, **{passed:,} pass** through `dynfuse.onnx.Backend` on a CPU, at
ONNX's own tolerances, and {refused:,} are refused with a `SpecError`. The other {unmatched} run, but
[expect values that no rule gives](#tests-that-cannot-be-matched). None gives a wrong result.
`pytest -m onnx_suite` checks this page. A test of an operator's expansion counts under that operator.

| operator | pass | refused | why |
|---|---:|---:|---|
{rows}

## Tests that cannot be matched

They count as neither passed nor refused.

- The six of Bernoulli expect the draws of NumPy's generator. Their shapes, types and possible values are
  checked.
- The two of `dft_inverse` expect 1.9e-7, the rounding error of an FFT in f32, where the exact result is 0,
  and allow 1e-7. They are checked against NumPy's FFT in f64, at the same tolerances.

## Refused tests

{names}
"""


@cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _exact_inverse(x, axis=1):
    y = np.fft.ifft(x.astype(np.float64).view(np.complex128)[..., 0], axis=int(axis))
    return [np.stack([y.real, y.imag], -1).astype(np.float32)]


def is_unmatched(test):
    return test.name.startswith(("test_bernoulli", "test_dft_inverse"))


def check(test, run):
    """`run` takes the inputs as a list and gives the outputs as one."""
    for inputs, outputs in test.data_sets:
        wanted, got = arrays(outputs), run(arrays(inputs))
        if is_unmatched(test):
            is_drawn = "bernoulli" in test.name
            wanted = (
                [(got[0] > 0).astype(wanted[0].dtype).reshape(wanted[0].shape)]
                if is_drawn
                else _exact_inverse(*arrays(inputs))
            )
        try:
            Runner.assert_similar_outputs(wanted, got, test.rtol, test.atol)
        except AssertionError as error:
            raise AssertionError(f"{test.name}: {error}") from None


def refusal(test):
    """None if it passes."""
    try:
        check(test, Backend.prepare(test.model).run)
    except SpecError as error:
        return error.cause
    return None


def _reason(cause):
    """The first finding, less its subject and its nodes."""
    return re.sub(r"^.*?: | \(nodes? '.*", "", cause.splitlines()[:2][-1])


def coverage_page():
    operators = {test.name: test.model.graph.node[-1].op_type for test in node_tests()}
    passed, refused = Counter(), defaultdict(dict)
    for test in node_tests():
        operator = operators.get(test.name.partition("_expanded")[0], operators[test.name])
        cause = refusal(test)
        passed[operator] += cause is None and not is_unmatched(test)
        if cause:
            refused[operator][test.name.removeprefix("test_")] = _reason(cause)
    rows = [
        f"| {name} | {count} | {len(refused[name]) or ''} | {_reasons(refused[name].values())} |"
        for name, count in sorted(passed.items())
    ]
    names = [f"- {name}: `{'` `'.join(tests)}`" for name, tests in sorted(refused.items()) if tests]
    return _PAGE.format(
        total=len(operators),
        version=onnx.__version__.rpartition(".")[0],
        passed=passed.total(),
        refused=sum(map(len, refused.values())),
        unmatched=sum(map(is_unmatched, node_tests())),
        rows="\n".join(rows),
        names="\n".join(names),
    )


def _reasons(reasons):
    general = (re.sub(r"the element type (?!string)\w+", "the element type", each) for each in reasons)
    return "; ".join(sorted(set(general)))


if __name__ == "__main__":
    print(coverage_page(), end="")
