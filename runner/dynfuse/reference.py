"""Evaluates a graph as written, in NumPy, to give the values that compiled kernels are checked against.

Integers are exact. Floats are computed in f64 and rounded to f32 after each operator, unless the tensor is
f64. They are rounded to f16 and bf16 only in data, by casts and in outputs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from dynfuse.errors import SpecError, suggestion
from dynfuse.graph import Graph, Number, Operation, Stage
from dynfuse.ir.dtypes import Array
from dynfuse.ops import as_tuple


def evaluate(
    graph: Graph,
    arrays: Mapping[str, Array],
    keep: Iterable[str] = (),
    prepared: dict[str, Array] | None = None,
) -> dict[str, Array]:
    """The outputs and the tensors to `keep`, as new arrays, given the inputs and constants.

    Calls that differ only in their inputs may share `prepared`, at first empty, to prepare only once.
    """
    returned = dict.fromkeys([*graph.outputs, *keep])
    for name in returned:
        if name not in graph.tensors:
            raise SpecError(f"unknown tensor '{name}'{suggestion(name, graph.tensors)}")
    operations = graph.operations_for(returned)
    of_run = [operation for operation in operations if operation.stage is Stage.RUN]
    lasting = {*returned, *(name for operation in of_run for name in operation.reads)}
    operations = of_run if prepared else operations
    uses = Counter([*returned, *(name for operation in operations for name in operation.reads)])
    rounded = set(graph.outputs)
    with np.errstate(all="ignore"):
        values = {
            name: _bound(graph, arrays, name) for name in (*graph.inputs, *graph.constants) if uses[name]
        }
        values |= prepared or {}
        for operation in operations:
            for name, result in zip(operation.outputs, results_of(operation, values), strict=True):
                tensor = graph.tensors[name]
                assert result.shape == tensor.shape, f"{operation} gave shape {result.shape}"
                held = result.astype(tensor.dtype.computed.numpy, copy=False)
                values[name] = held.astype(tensor.dtype.numpy, copy=False) if name in rounded else held
                if prepared is not None and operation.stage is Stage.PREPARE and name in lasting:
                    prepared[name] = values[name]
            for name in operation.reads:
                uses[name] -= 1
                if not uses[name]:
                    del values[name]
        return {name: np.array(values[name], graph.tensors[name].dtype.numpy, order="C") for name in returned}


def _bound(graph: Graph, arrays: Mapping[str, Array], name: str) -> Array:
    tensor = graph.tensors[name]
    if name not in arrays:
        raise SpecError(f"'{name}' has no data")
    array = np.asarray(arrays[name], tensor.dtype.numpy)
    if array.shape != tensor.shape:
        raise SpecError(f"'{name}' must be shaped {list(tensor.shape)}, but its data is {list(array.shape)}")
    return array


def _widened(operand: str | Number, values: Mapping[str, Array]) -> Array:
    array = (
        np.array(operand.value, operand.dtype.computed.numpy)
        if isinstance(operand, Number)
        else values[operand]
    )
    return array if array.dtype.kind in "iub" else array.astype(np.float64, copy=False)


def results_of(operation: Operation, values: Mapping[str, Array]) -> list[Array]:
    widened = [None if operand is None else _widened(operand, values) for operand in operation.inputs]
    try:
        return [np.asarray(result) for result in as_tuple(operation.operator.reference(*widened))]
    except SpecError as error:
        raise SpecError(f"{operation.name}: {error.cause}", operation.location) from None
