from pathlib import Path

import pytest

from dynfuse.ops import OPERATORS
from dynfuse.ops.manual import manual
from dynfuse.ops.registry import FAMILIES, operators_in
from tests.support.operator_cases import GROUPS


def test_every_operator_has_a_case():
    assert {case.operator for cases in GROUPS.values() for case in cases} == set(OPERATORS) - {"grad"}


def test_names_are_distinct_and_in_lower_case():
    names = [operator.name for family in FAMILIES for operator in operators_in(family)]
    assert names == [name.lower() for name in OPERATORS]


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_an_operator_is_documented_and_leaves_the_keys_of_an_entry_free(operator):
    assert vars(operator)["__doc__"]
    keys = ["op", "inputs", "output", "name", "stage", *operator.model_fields, *operator.keywords()]
    assert len(set(keys)) == len(keys)


def test_the_manual_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text("utf-8") == manual(), "run: python -m dynfuse.ops.manual > docs/operators.md"
