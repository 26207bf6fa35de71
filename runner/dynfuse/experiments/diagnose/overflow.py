"""Traces infinities and NaNs back to the operator whose result is too large for its dtype."""

from collections.abc import Collection, Mapping

import numpy as np

from dynfuse import reference
from dynfuse.experiments.diagnose.tolerances import is_finite
from dynfuse.experiments.records import FirstMismatch
from dynfuse.graph.model import Graph, Operation
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Plan


def find_overflow(
    graph: Graph, data: Mapping[str, Array], plan: Plan, suspects: Collection[str]
) -> FirstMismatch | None:
    """The first overflow that reaches one of the `suspects` through tensors that are not finite."""
    if not suspects:
        return None
    path, values = trace_non_finite(graph, data, suspects)
    first = next((each for each in path if overflows(*each, values)), None)
    if first is None:
        return None
    operation, name = first
    array, dtype = values[name], graph.tensors[name].dtype
    largest, count = float(np.nextafter(*np.array([np.inf, 0], dtype.numpy))), np.isinf(array).sum()
    detail = (
        f"'{operation.name}' ({operation.operator.name}) overflows {dtype}, which ends at {largest:g}: "
        f"{count:,} of {array.size:,} elements become infinite. Scale its inputs down, or use a wider dtype"
    )
    kernel = kernel_of(operation, plan)
    return FirstMismatch(kernel=kernel, detail=detail, tensor=name, operator=kernel and operation.name)


def trace_non_finite(
    graph: Graph, data: Mapping[str, Array], suspects: Collection[str]
) -> tuple[list[tuple[Operation, str]], dict[str, Array]]:
    """The results that aren't finite and lead to the `suspects`, in order; and the reference's values."""
    operations = graph.operations_for(suspects)
    names = [name for each in operations for name in (*each.reads, *each.outputs)]
    values = reference.evaluate(graph, data, keep=names)
    reached, path = set(suspects), []
    for operation in reversed(operations):
        for name in operation.outputs:
            if name in reached and not is_finite(values[name]):
                reached.update(operation.reads)
                path.append((operation, name))
    return path[::-1], values


def kernel_of(operation: Operation, plan: Plan) -> str | None:
    return next((each.name for each in plan.kernels if operation.name in each.operators), None)


def overflows(operation: Operation, name: str, values: Mapping[str, Array]) -> bool:
    """An infinity that it is given, or an exact one such as `log(0)`, is no overflow."""
    if is_finite(values[name]):
        return False
    try:
        with np.errstate(all="ignore", over="raise"):
            exact = reference.results_of(operation, values)[operation.outputs.index(name)]
    except FloatingPointError:
        return True
    return bool((np.isfinite(exact) & np.isinf(values[name])).any())
