"""Runs ONNX's node tests: `python -m tests.support.onnx_suite > docs/onnx-coverage.md`."""

import re
import warnings
from collections import Counter, defaultdict
from functools import cache

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from dynfuse import SpecError
from dynfuse.onnx import Backend

_PAGE = """\
# ONNX coverage

<!-- Generated: python -m tests.support.onnx_suite > docs/onnx-coverage.md -->

Of the {total:,} node tests in onnx {version}, **{passed:,} pass** through `dynfuse.onnx.Backend` on a CPU, at
ONNX's own tolerances. The other {refused:,} are refused with a `SpecError`; none gives a wrong result.
`pytest -m onnx_suite` checks this page. A test of an operator's expansion counts under that operator.

| operator | pass | refused | why |
|---|---:|---:|---|
{rows}

## Refused tests

{names}
"""


@cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def check(test, run):
    """`run` takes the inputs as a list and gives the outputs as one."""
    for inputs, outputs in test.data_sets:
        try:
            Runner.assert_similar_outputs(arrays(outputs), run(arrays(inputs)), test.rtol, test.atol)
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
        passed[operator] += cause is None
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
        refused=len(operators) - passed.total(),
        rows="\n".join(rows),
        names="\n".join(names),
    )


def _reasons(reasons):
    general = (re.sub(r"the element type (?!string)\w+", "the element type", each) for each in reasons)
    return "; ".join(sorted(set(general)))


if __name__ == "__main__":
    print(coverage_page(), end="")
