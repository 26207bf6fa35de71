"""Finds states that always hold the same value, such as the step counts of an optimiser's calls."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import replace

from dynfuse.graph.model import Graph, Operation


def equal_counters(graph: Graph, starts: Mapping[str, Hashable]) -> dict[str, str]:
    """For each of these states that repeats an earlier one, that one's name.

    A counter's next value depends on nothing but the counter and numbers. `starts` are equal for states that
    start alike.
    """
    writers = {output: operation for operation in graph.operations for output in operation.outputs}
    firsts: dict[Hashable, str] = {}
    repeats = {}
    for state, start in starts.items():
        if state in graph.states and (recurrence := _recurrence(state, graph.states[state], writers)):
            repeats[state] = firsts.setdefault((start, recurrence), state)
    return {state: first for state, first in repeats.items() if state != first}


def _recurrence(state: str, following: str, writers: Mapping[str, Operation]) -> str | None:
    """How the next value is computed, in words that name no tensor. None if it needs another input."""
    numbers, names, lines = {state: 0, following: 1}, [following], []
    for name in names:
        if not (operation := writers.get(name)):
            return None
        for read in operation.reads:
            if read not in numbers:
                numbers[read] = len(numbers)
                names.append(read)
        operands = [numbers[each] if isinstance(each, str) else each for each in operation.inputs]
        lines.append((operation.operator, operands, operation.outputs.index(name)))
    return repr(lines)


def without_repeats(graph: Graph, firsts: Mapping[str, str], kept: Container[str]) -> Graph:
    """Readers of a repeated state read the first, so what they compute from it is a common subexpression."""
    unused = {graph.states[state] for state in firsts if graph.states[state] not in kept}
    return replace(
        graph,
        tensors={name: tensor for name, tensor in graph.tensors.items() if name not in firsts},
        operations=tuple(
            replace(each, inputs=tuple(firsts.get(x, x) if isinstance(x, str) else x for x in each.inputs))
            for each in graph.operations
        ),
        inputs=tuple(name for name in graph.inputs if name not in firsts),
        outputs=tuple(name for name in graph.outputs if name not in unused),
        states={name: holder for name, holder in graph.states.items() if name not in firsts},
    )
