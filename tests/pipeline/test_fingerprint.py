from dataclasses import fields, replace

import pytest

from dynfuse.pipeline import Engine
from dynfuse.pipeline.fingerprint import fingerprint
from dynfuse.runtime import open_device
from dynfuse.spec import Definition
from dynfuse.spec.data.sources import Promised
from tests.support.specs import document, load, with_operators


def of_formula(formula, **keys):
    return fingerprint(load(with_operators(formula, **keys)).graph)


def test_places_in_the_text_do_not_count():
    text = "tensors: {x: {shape: [3]}, y: {memory: core}}\noperators: ['y = exp(x)']"
    first, moved = load(text).graph, load(f"# A comment.\n{text}").graph
    assert first != moved
    assert fingerprint(first) == fingerprint(moved)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("y = exp(x)", "y = sin(x)"),
        ("y = x * 0.0", "y = x * -0.0"),
        ("y = x - 1", "y = 1 - x"),
        ("y = cumsum(x)", "y = cumsum(x, reverse=true)"),
    ],
)
def test_operators_numbers_and_attributes_count(one, other):
    assert of_formula(one) == of_formula(one) != of_formula(other)


def test_every_field_of_a_graph_counts():
    graph = load(with_operators("y = exp(x)")).graph
    changed = [replace(graph, **{each.name: "other"}) for each in fields(graph)]
    assert len({fingerprint(each) for each in (graph, *changed)}) == len(changed) + 1


def test_equal_graphs_share_a_workload_unless_their_constants_or_options_differ():
    tensors = {
        "x": {"shape": [3], "dtype": "f32"},
        "w": {"shape": [], "constant": True, "data": {"fill": "$fill"}},
    }
    params = {"label": 0, "fill": 1, "fuse": True}
    spec = with_operators("y = x + w", tensors=tensors, params=params, options={"fuse": "$fuse"})
    engine = Engine(open_device("cpu"))

    def workload(bound=None, **given):
        return engine.workload(Definition(document(spec), given).resolve(bound))

    first = workload()
    assert workload(label=1) is workload({"x": Promised((3,), first.plan.buffers["x"].tensor.dtype)}) is first
    assert workload(fill=2) is not first
    assert workload(fuse=False) is not first
