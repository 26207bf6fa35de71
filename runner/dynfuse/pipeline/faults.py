"""Finds the operator, and its place in the spec, that a kernel's fault comes from."""

from dynfuse.graph.model import Graph
from dynfuse.ops.base import INTEGERS
from dynfuse.plan.model import Plan
from dynfuse.runtime import Executor, FaultError
from dynfuse.spec import Spec


def settle(executor: Executor, step: Spec) -> tuple[int, bool]:
    """As the executor does, but a fault names the operator that met it."""
    try:
        return executor.settle()
    except FaultError as error:
        raise _located(error, executor.plan, step.graph) from None


def _located(error: FaultError, plan: Plan, graph: Graph) -> FaultError:
    """Only the first fault is kept, since the others may follow from it."""
    fault = error.faults[0]
    names = next(each.operators for each in plan.kernels if fault in each.faults)
    indexing = [
        each
        for each in graph.operations
        if each.name in names and INTEGERS in each.operator.independent.values()
    ]
    if not indexing:
        return FaultError([fault])
    culprit = next((each for each in indexing if fault.startswith(each.operator.name)), indexing[0])
    # The message ends with the name of a kernel, which may be that of any operator in it.
    return FaultError([f"{culprit.name}: {fault.partition(' (in ')[0]}"], culprit.location)
