"""Finds the first kernel whose result departs from the reference."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from dynfuse import reference
from dynfuse.experiments.records import Departure
from dynfuse.experiments.tolerances import compare_arrays
from dynfuse.graph.model import Graph
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Plan
from dynfuse.runtime import Binding
from dynfuse.spec.models import Tolerance

_REORDERED = "#reordered"


def find_departure(
    graph: Graph,
    data: Mapping[str, Array],
    plan: Plan,
    binding: Binding,
    wrong: Collection[str],
    tolerance: Tolerance,
    rtols: Mapping[str, float],
) -> Departure:
    """Runs the plan again, kernel by kernel, and looks at the results that the `wrong` outputs rest on."""
    needed = set(wrong)
    for kernel in reversed(plan.kernels):
        if needed.intersection(kernel.results):
            needed.update(name for name in kernel.arguments if name not in kernel.results)
    written = {name for operation in graph.operations for name in operation.outputs}
    originals = {name: name if name in written else name.removesuffix(_REORDERED) for name in needed}
    originals = {name: original for name, original in originals.items() if original in written}
    wanted = reference.evaluate(graph, data, keep=originals.values())

    #: For each result that the reference lacks, the kernels that it could not clear.
    unchecked: dict[str, list[str]] = {}
    for kernel, results in binding.trace():
        suspects = [suspect for name in kernel.arguments for suspect in unchecked.get(name, ())]
        for name in filter(needed.__contains__, kernel.results):
            if name not in originals or name not in results:
                unchecked[name] = list(dict.fromkeys([*suspects, kernel.name]))
                continue
            original = originals[name]
            views = [results[name]] if name == original else _in_any_order(results[name], wanted[original])
            agreements = [
                compare_arrays(view, wanted[original], tolerance, rtols[original]) for view in views
            ]
            if not any(agreement.passed for agreement in agreements):
                detail = (
                    f"kernel '{kernel.name}' ({kernel.schedule}) is the first to depart from the reference, "
                    f"in '{original}': {agreements[0].detail}"
                )
                if names := ", ".join(f"'{suspect}'" for suspect in dict.fromkeys(suspects)):
                    detail += f". It reads results of {names}, which the reference cannot check"
                return Departure(kernel=kernel.name, detail=detail)
    detail = (
        "every kernel agrees with the reference, so the expected values differ from what the spec computes"
    )
    return Departure(kernel=None, detail=detail)


def _in_any_order(stored: Array, like: Array) -> Iterator[Array]:
    """A plan does not say how it reordered a tensor's axes, so each order that fits the shape is tried."""
    stored, shape = stored.squeeze(), like.squeeze().shape
    for order in itertools.permutations(range(stored.ndim)):
        if tuple(stored.shape[axis] for axis in order) == shape:
            yield stored.transpose(order).reshape(like.shape)
