"""Every operator's gradient rule against PyTorch's autograd."""

from collections import defaultdict

import numpy as np
import pytest

from dynfuse.ir.dtypes import DType
from dynfuse.ops import OPERATORS, Operator
from tests.ops.test_against_torch import CASES
from tests.support.gradient_oracle import check_gradients, is_float

_MOST_CASES, _MOST_ELEMENTS = 16, 20_000
#: Their float operands decide only results that are no floats.
_NO_FLOAT_RESULT = {
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "isnan",
    "isinf",
    "argmax",
    "argmax_pool",
    "argmin",
    "quantize",
    "size",
    "any",
    "all",
}


def _by_operator():
    """Of the cases that differ only in their dtype, the last is kept."""
    cases = defaultdict(dict)
    for each in (each for group in CASES.values() for each in group):
        if any(map(is_float, each.inputs)) and sum(map(np.size, each.inputs)) <= _MOST_ELEMENTS:
            operands = [x.shape if isinstance(x, np.ndarray) else x for x in each.inputs]
            cases[each.operator][repr((operands, each.attributes))] = each
    return {name: list(own.values()) for name, own in cases.items()}


BY_OPERATOR = _by_operator()
DIFFERENTIABLE = [
    name
    for name, operator in OPERATORS.items()
    if name not in {*_NO_FLOAT_RESULT, "grad"}
    and any(
        DType.F32 in operator.independent.get(role, operator.accepts).members
        for role in operator.operand_names(len(operator.operands))
    )
]


def test_every_float_operator_has_a_rule():
    assert [name for name in DIFFERENTIABLE if OPERATORS[name].gradient is Operator.gradient] == []


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if not OPERATORS[name].needs_constants])
def test_gradients_agree_with_pytorch(name):
    cases = BY_OPERATOR[name]
    chosen = np.random.default_rng(0).permutation(len(cases))[:_MOST_CASES]
    assert sum(check_gradients(cases[position]) for position in chosen)
