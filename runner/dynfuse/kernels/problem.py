"""The name of the problem that a kernel solves, by which tunings and locks store its tiling.

Users keep these names, so their words are permanent. docs/architecture.md defines them.
"""

from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

from dynfuse.fusion.groups import COLUMN, ROW, Group
from dynfuse.ir.bounded import highest
from dynfuse.ir.expr import Apply, Expr, Load, Tensor
from dynfuse.ir.index import Index
from dynfuse.ir.nodes import Problem
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import walk
from dynfuse.kernels.emit.lanes import first_step
from dynfuse.target import Target

_ROUNDINGS = (Primitive.ROUND_TO_F16, Primitive.ROUND_TO_BF16)


def problem_name(group: Group, target: Target, constants: AbstractSet[Tensor], tf32: bool) -> str:
    """For example "mma reduce rows=8 columns=64 in=f16[512]:columns out=f16[8]".

    A run-time size is written as the end of its range.
    """

    def operand(roots: Iterable[Expr], axes: Mapping[str, str]) -> str:
        """`axes` has the index variable of each axis that the operand may be contiguous along."""
        return _listed(
            _tensor(load.tensor)
            + next((f":{axis}" for axis, name in axes.items() if first_step(load.offset, name) == 1), "")
            + ":const" * (load.tensor in constants)
            for load in _value_loads(roots)
        )

    kind, sizes, operands = group.anchor.problem if group.anchor else _unanchored_problem(group)
    fields = {**sizes, **{name: operand(*each) for name, each in operands.items()}}
    if tf32:
        fields["math"] = "tf32"
    if group.anchor:
        fields["epilogue"] = _epilogue(group, group.anchor.output.size)
    fields["out"] = _listed(_tensor(store.tensor) for store in group.stores)
    return " ".join([target.name, kind, *(f"{name}={_written(value)}" for name, value in fields.items())])


def _unanchored_problem(group: Group) -> Problem:
    values = [*(each.body for each in group.reductions), *_stored_values(group)]
    if not group.reductions:
        return Problem("map", {"elements": group.rows}, {"in": (values, {"elements": ROW})})
    sizes = {"rows": group.rows, "columns": group.columns}
    return Problem("reduce", sizes, {"in": (values, {"columns": COLUMN, "rows": ROW})})


def _epilogue(group: Group, results: int) -> str:
    if group.reduces_result:
        return "reduction"
    values = _stored_values(group)
    if sizes := [highest(load.tensor.size) for load in _value_loads(values)]:
        return "residual" if max(sizes) >= highest(results) else "bias"
    primitives = {term.primitive for term in walk(values) if isinstance(term, Apply)}
    return "activation" if primitives.difference(_ROUNDINGS) else "none"


def _stored_values(group: Group) -> list[Expr]:
    return [store.put.value for store in group.stores]


def _value_loads(roots: Iterable[Expr]) -> list[Load]:
    """Without those that only find a position, such as a gather's indices."""
    terms = walk(roots, enter=lambda term: not isinstance(term, Load | Index))
    return [term for term in terms if isinstance(term, Load)]


def _written(value: Any) -> str:
    return "x".join(map(_written, value)) if isinstance(value, tuple) else str(highest(value))


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{highest(tensor.size)}]"


def _listed(tensors: Iterable[str]) -> str:
    return "+".join(sorted(set(tensors))) or "none"
