"""What a spec may say of states, steps and buckets, and how the reference takes them."""

import pytest

from dynfuse import run_reference
from dynfuse.graph import Stage
from tests.support.specs import load, refusal


def spec(tensors, *operators, head=""):
    """The tensors are on line 2."""
    return f"{head or 'steps: 3'}\ntensors: {{{tensors}}}\noperators:\n" + "".join(
        f"  - {each}\n" for each in operators
    )


STATE = "s: {shape: [2], next: t}"
REFUSALS = {
    "the state is f32, but its next, 't', is i32": (spec(STATE, "t = cast(s, to=i32)"), 2),
    "keeps changing: [2], then [4], then [8]": (spec(STATE, "t = concat(s, s, axis=0)"), 2),
    "unknown tensor 't'": (spec(STATE, "u = s + 1"), 2),
    "an operator writes it, so it cannot have 'next'": (spec(f"{STATE}, t: {{next: s}}", "t = s + 1"), 2),
    "a state is never constant": (spec("s: {shape: [2], constant: true, next: t}", "t = s + 1"), 2),
    "record 't' instead": (spec("s: {shape: [2], record: true, next: t}", "t = s + 1"), 2),
    "is [2] in the first step and [1] in the others": (
        spec(f"{STATE}, y: {{record: true}}", "t = s[:1]", "y = s * 2"),
        2,
    ),
    "(after the first step, when 's' is [1])": (spec(STATE, "t = s[1][None]"), 4),
    "but 'u' is bool[2]": (spec(STATE, "t = s + 1", "u = t > 1", head="steps: {count: 2, until: u}"), 1),
    "but 'u' is f32[]": (spec(STATE, "t = s + 1", "u = sum(t)", head="steps: {count: 2, until: u}"), 1),
    "unknown tensor 'u'": (spec(STATE, "t = s + 1", head="steps: {count: 2, until: u}"), 1),
    "steps": (spec(STATE, "t = s + 1", head="steps: 0"), 1),
    "buckets: unknown param 'n'": (spec(STATE, "t = s + 1", head="buckets: {n: [4]}"), 1),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_mistake_is_refused_at_its_place(cause):
    text, line = REFUSALS[cause]
    error = refusal(text)
    assert cause in error.cause
    assert error.location.line == line


def test_each_call_of_a_block_has_its_own_states():
    total = {
        "inputs": ["x"],
        "tensors": {"sum": {"shape": [], "next": "y"}},
        "operators": ["y = sum + x"],
        "output": "y",
    }
    chain = {
        "steps": 4,
        "blocks": {"total": total},
        "tensors": {"one": {"data": {"values": 1.0}}, "out": {"record": True}},
        "operators": ["out = total(one, repeat=2)"],
    }
    results = {name: array.tolist() for name, array in run_reference(chain).items()}
    assert results == {"out": [1, 3, 6, 10], "out/0/sum": 4, "out/1/sum": 10}


def test_a_state_that_never_changes_is_not_copied_and_is_no_constant():
    graph = load(spec("s: {data: {values: [1, 2]}, next: s}, y: {}", "y = s * 2")).graph
    assert graph.states == {}
    assert [(each.name, each.stage) for each in graph.operations] == [("y", Stage.RUN)]
