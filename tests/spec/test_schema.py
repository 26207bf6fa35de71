import json

import pytest

from dynfuse import SpecError
from dynfuse.spec.schema import schema_text
from tests.support.specs import SPECS, document, load, with_operators

STORED = (SPECS.parent / "schemas/spec.schema.json").read_text()
Draft202012Validator = pytest.importorskip("jsonschema").Draft202012Validator
VALIDATOR = Draft202012Validator(json.loads(STORED))

UNUSUAL = """
version: 1
name: 2024
tags: one
seed: $n + 1
params: {n: 2, kind: F16, flag: no, data: {fill: 1}, shape: [2, 2]}
options: {fuse: $flag, tf32: ON}
sweep: {n: [1, 2]}
lock: {version: 1, kernels: {abc: {tile: 4}}}
tensors:
  x: {shape: [$n, 2 * 1], dtype: $kind, data: {random: Uniform, low: -1, high: $n}}
  w: {shape: $shape, dtype: float16, constant: yes, data: $data}
  y:
operators:
  - {op: Add, inputs: [x, w], output: a, stage: RUN}
  - {op: clamp, inputs: a, output: b, min: -inf, max: $n * 3}
  - {op: gelu, inputs: [b], output: c, approximate: NONE}
  - {op: sum, inputs: [c], output: [d], axis: $n - 1, keepdims: on}
  - {op: cast, inputs: [d], output: y, to: Float32}
expect:
  reference: {rtol: 1 / 8}
  tensors: {y: {values: [[inf], [1]]}}
"""


def test_the_stored_schema_is_current():
    assert schema_text() == STORED, "run: python -m dynfuse.spec.schema > schemas/spec.schema.json"
    Draft202012Validator.check_schema(VALIDATOR.schema)


def test_it_accepts_every_spelling():
    assert load(UNUSUAL).graph.outputs == ("y",)
    VALIDATOR.validate(document(UNUSUAL).root.plain())


@pytest.mark.parametrize("path", sorted(SPECS.rglob("*.yaml")), ids=lambda path: path.stem)
def test_it_accepts_the_projects_specs(path):
    VALIDATOR.validate(document(path).root.plain())


@pytest.mark.parametrize(
    "spec",
    [
        with_operators("y = x", bogus=1),
        with_operators("y = x", tensors={"y": {"dtype": "f8"}}),
        with_operators({"op": "rleu", "inputs": ["x"], "output": "y"}),
        with_operators({"op": "sum", "inputs": ["x"], "output": "y", "axs": 0}),
    ],
)
def test_it_rejects_what_the_reader_does(spec):
    assert not VALIDATOR.is_valid(json.loads(json.dumps(spec)))
    with pytest.raises(SpecError):
        load(spec)
