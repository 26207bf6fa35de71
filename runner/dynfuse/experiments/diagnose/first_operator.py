"""Narrows a first mismatch from a kernel to one of its operators."""

from collections.abc import Mapping
from dataclasses import replace

from dynfuse import reference
from dynfuse.errors import DynfuseError
from dynfuse.experiments.diagnose.overflow import overflows
from dynfuse.experiments.diagnose.tolerances import compare_arrays, default_rtols
from dynfuse.experiments.records import FirstMismatch
from dynfuse.graph.model import Graph, Operation, Stage
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine, plan_without_device
from dynfuse.runtime import ConstantStore, Workload
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Tolerance


def with_first_operator(
    found: FirstMismatch, spec: Spec, data: Mapping[str, Array], engine: Engine, tolerance: Tolerance
) -> FirstMismatch:
    """A fused operator's result never reaches memory, so the kernel's operators are run again, unfused."""
    if found.operator or not (found.kernel and found.tensor):
        return found
    kernel = next(each for each in engine.workload(spec).plan.kernels if each.name == found.kernel)
    *earlier, last = spec.graph.operations_for([found.tensor])
    operations = [*(each for each in earlier if each.name in kernel.operators), last]
    first, finding = last, f"that is the result of {_named(last)}"
    if operations[1:]:
        try:
            first, finding = _first_to_differ(operations, spec, data, engine, tolerance)
        except DynfuseError as error:
            finding += f"; the operators before it could not be run one at a time: {error.cause}"
    return found.model_copy(update={"operator": first.name, "detail": f"{found.detail}\n{finding}"})


def _first_to_differ(
    operations: list[Operation], spec: Spec, data: Mapping[str, Array], engine: Engine, tolerance: Tolerance
) -> tuple[Operation, str]:
    outputs = tuple(name for each in operations for name in each.outputs)
    inputs = tuple(dict.fromkeys(name for each in operations for name in each.reads if name not in outputs))
    part = Graph(
        spec.graph.tensors, tuple(replace(each, stage=Stage.RUN) for each in operations), inputs, (), outputs
    )
    wanted = reference.evaluate(spec.graph, data, keep=[*inputs, *outputs])

    plan = plan_without_device(spec.with_graph(part), engine.target, fuse=False)
    constants = ConstantStore(engine.device, spec.load, engine.launcher.name)
    executor = Workload(engine.device, plan, constants).bind({name: wanted[name] for name in inputs})
    executor.launch()
    got, rtols = executor.outputs(), default_rtols(spec.graph, spec.options.tf32)

    #: Unfused, they are stored in a dtype too narrow for them, which the fused kernel is spared.
    overflowed: set[str] = set()
    for operation in operations:
        if overflowed.intersection(operation.reads):
            overflowed.update(operation.outputs)
            continue
        overflowed.update(name for name in operation.outputs if overflows(operation, name, wanted))
        for name in operation.outputs:
            if not (agreement := compare_arrays(got[name], wanted[name], tolerance, rtols[name])).passed:
                return (
                    operation,
                    f"unfused, its first operator to differ is {_named(operation)}: {agreement.detail}",
                )
    return operations[-1], (
        f"that is the result of {_named(operations[-1])}. Unfused and given the reference's inputs, the "
        "operators agree, so the fault is in the fused kernel, or small errors in its inputs have grown"
    )


def _named(operation: Operation) -> str:
    return f"'{operation.name}' ({operation.operator.name})"
