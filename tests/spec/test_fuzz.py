"""Whatever is written, a spec loads or raises a SpecError."""

import copy
import os

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from dynfuse import SpecError
from dynfuse.ops import OPERATORS
from dynfuse.spec import Definition
from dynfuse.spec.language import sections
from tests.support.specs import SPECS, document, with_operators

fuzz = settings(
    max_examples=int(os.environ.get("DYNFUSE_FUZZ_EXAMPLES", 300)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

TEXTS = [path.read_text() for path in sorted((SPECS / "regression").glob("*.yaml"))]
ATTRIBUTES = sorted({name for operator in OPERATORS.values() for name in operator.model_fields})
KEYS = [
    *sections.SPEC_KEYS,
    *sections.BLOCK_KEYS,
    *sections.Declaration.model_fields,
    *sections.Data.model_fields,
]
ATOMS = (
    """x y f $n $l $s $m $none 0 1 -1 2.5 1e999 2**900 inf nan true None ... 'x' "$s" "" f16 x.shape [] ()"""
)
SYMBOLS = "+ - * / // % ** @ & | ^ < =="
PARAMS = {"n": 2, "l": [1, [2]], "s": "x", "m": {"a": 1}, "none": "null"}
BLOCKS = {"f": {"inputs": ["x"], "params": {"axis": 1}, "operators": ["y = x * $axis"], "output": "y"}}


def compounds(parts):
    callees = st.sampled_from([*OPERATORS, *["f", "$s", "$n", "$l"] * 5])
    keyword = st.builds(
        "{}={}".format, st.sampled_from([*ATTRIBUTES, *["repeat", "name", "stage"] * 4]), parts
    )
    arguments = st.builds(list.__add__, st.lists(parts, max_size=3), st.lists(keyword, max_size=2))
    return st.one_of(
        st.builds("{} {} {}".format, parts, st.sampled_from(SYMBOLS.split()), parts),
        st.builds("{}({})".format, callees, arguments.map(", ".join)),
        *(
            st.builds(form.format, parts, parts)
            for form in ("{}[{}]", "x[{}:{}]", "[{}, {}]", "~{}", "-({})")
        ),
    )


expressions = st.recursive(st.sampled_from(ATOMS.split()), compounds, max_leaves=6)
words = st.sampled_from([*KEYS, *ATOMS.split(), "op", "normal", "uniform", "core", "bool", "u8", "a.npy"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | words | expressions
anything = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=5)


def load_or_refuse(source):
    read = document(source)
    read.header()
    try:
        spec = Definition(read).resolve()
        for name, entry in spec.inputs.items():
            if entry.tensor.size < 1000:
                assert spec.load(name).shape == entry.tensor.shape
        for name in spec.expect.tensors:
            spec.expected(name)
    except SpecError as error:
        assert error.cause
        if isinstance(source, str):
            assert error.location.file == "test.yaml"
    else:
        assert spec.graph.outputs


@seed(1)
@fuzz
@given(expressions | st.text("xy$=()[],:.'\"\\*-1e ", max_size=12))
def test_formulas(expression):
    load_or_refuse(with_operators(f"y = {expression}", params=PARAMS, blocks=BLOCKS))


@seed(2)
@fuzz
@given(
    st.sampled_from(TEXTS), st.randoms(use_true_random=True), st.text("{}[]:,-&*!<#$'\"\n\t?|1a ", max_size=3)
)
def test_edited_text(text, random, inserted):
    start = random.randrange(len(text))
    load_or_refuse(text[:start] + inserted + text[start + random.randrange(4) :])


@seed(3)
@fuzz
@given(st.sampled_from(TEXTS), st.randoms(use_true_random=True), words, anything)
def test_edited_values(text, random, key, value):
    spec = document(text).root.plain()
    spec["params"] = copy.deepcopy(PARAMS) | spec.get("params", {})
    containers = [spec]
    for container in containers:
        children = container.values() if isinstance(container, dict) else container
        containers += [child for child in children if child and isinstance(child, dict | list)]
    chosen = random.choice(containers)
    chosen[random.choice([*chosen, key] if isinstance(chosen, dict) else range(len(chosen)))] = value
    load_or_refuse(spec)
