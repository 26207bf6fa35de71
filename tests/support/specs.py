"""Short ways to load a spec from YAML text and to see what it computes."""

import textwrap
from pathlib import Path

import pytest

from dynfuse import SpecError, reference
from dynfuse.spec import Definition, Document, read_document
from dynfuse.spec.yaml.nodes import Origin
from dynfuse.spec.yaml.reader import read_yaml

SPECS = Path(__file__).parents[2] / "specs"


def document(source):
    """From YAML text, a path or a mapping."""
    if isinstance(source, str):
        return Document(
            *read_yaml(textwrap.dedent(source).lstrip("\n").encode(), Origin("test.yaml", Path()))
        )
    return read_document(source)


def load(source, params=None, keep=(), bound=None):
    return Definition(document(source), params, keep).resolve(bound)


def values(source, params=None, keep=()):
    spec = load(source, params, keep)
    outputs = reference.evaluate(spec.graph, {name: spec.load(name) for name in spec.inputs})
    return {name: array.tolist() for name, array in outputs.items()}


def refusal(source, params=None, keep=(), bound=None):
    with pytest.raises(SpecError) as caught:
        spec = load(source, params, keep, bound)
        for name in spec.inputs:
            spec.load(name)
    return caught.value


def reading(file, dtype=None, shape=None, **fields):
    """A spec whose output is a file's array."""
    declared = {"dtype": dtype, "shape": shape, "data": {"file": str(file), **fields}}
    return with_operators("y = x", tensors={"x": declared})


def read(file, dtype=None, shape=None, **fields):
    return load(reading(file, dtype, shape, **fields)).load("x")


def with_operators(*operators, x=(1, 2, 3), **keys):
    """A spec from the input `x` to the output `y`."""
    tensors = {"x": {"data": {"values": x}}, "y": {"memory": "core"}, **keys.pop("tensors", {})}
    return {"tensors": tensors, "operators": list(operators), **keys}
