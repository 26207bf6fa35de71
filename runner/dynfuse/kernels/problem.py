"""The name of the problem that a kernel solves, by which tunings and locks store its tiling.

Users keep these names, so their words are permanent. docs/architecture.md defines them.
"""

import math
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet

from dynfuse.fusion.groups import COLUMN, ROW, Group
from dynfuse.ir.anchors import Attention, Contraction, Scan, Sort, Window
from dynfuse.ir.expr import Apply, Expr, Load, Tensor
from dynfuse.ir.index import Index
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.skinny import UNIT, K, SkinnyProducts
from dynfuse.ir.terms import walk
from dynfuse.kernels.emit.lanes import first_step
from dynfuse.target import Target

_ROUNDINGS = (Primitive.ROUND_TO_F16, Primitive.ROUND_TO_BF16)


def problem_name(group: Group, target: Target, constants: AbstractSet[Tensor], tf32: bool) -> str:
    """For example "mma reduce rows=8 columns=64 in=f16[512]:columns out=f16[8]"."""

    def operand(roots: Iterable[Expr], axes: Mapping[str, str]) -> str:
        """`axes` has the index variable of each axis that the operand may be contiguous along."""
        return _listed(
            _tensor(load.tensor)
            + next((f":{axis}" for axis, name in axes.items() if first_step(load.offset, name) == 1), "")
            + ":const" * (load.tensor in constants)
            for load in _value_loads(roots)
        )

    fields: dict[str, object]
    match node := group.anchor:
        case Contraction():
            kind, (batches, m, n) = "contraction", node.output.shape
            fields = {"batches": batches, "m": m, "n": n, "k": node.k}
            fields["math"] = "tf32" if tf32 else node.operand_dtype
            fields["a"] = operand([node.a], {"k": "r0", "m": "i1"})
            fields["b"] = operand([node.b], {"k": "r0", "n": "i2"})
        case SkinnyProducts():
            kind = "skinny"
            fields = {"m": group.rows, "n": node.output.size // group.rows, "k": group.columns}
            fields["math"] = node.operand_dtype
            fields["a"] = operand([node.vector], {"k": K, "m": ROW})
            fields["b"] = operand(node.weights, {"k": K, "n": UNIT})
        case Attention():
            kind, (heads, queries, value_dim) = "attention", node.output.shape
            fields = {"heads": heads, "queries": queries, "keys": node.keys}
            fields |= {"head_dim": node.head_dim, "value_dim": value_dim, "math": node.operand_dtype}
            fields["causal"] = "no" if node.causal_offset is None and node.offset is None else "yes"
            fields["q"] = operand([node.query], {"dim": "r1", "queries": "i1"})
            fields["k"] = operand([node.key], {"dim": "r1", "keys": "r0"})
            fields["v"] = operand([node.value], {"dim": "i2", "keys": "r0"})
            fields["mask"] = operand([node.score], {"keys": "r0", "queries": "i1"})
        case Window():
            kind, shape = "window", node.output.shape
            fields = {"shape": "x".join(map(str, shape)), "taps": math.prod(node.extents)}
            fields["in"] = operand([node.body], {f"axis{axis}": f"i{axis}" for axis in range(len(shape))})
        case Scan():
            kind, length = "scan", node.output.shape[node.axis]
            fields = {"rows": node.output.size // length, "columns": length}
            fields["in"] = operand([node.body], {"columns": f"i{node.axis}"})
        case Sort():
            kind, kept = "sort", node.output.shape[node.axis]
            fields = {"rows": node.output.size // kept, "columns": node.length, "kept": kept}
            fields["in"] = operand([node.entry, node.upper], {"columns": f"i{node.axis}"})
        case None if group.reductions:
            kind, fields = "reduce", {"rows": group.rows, "columns": group.columns}
            bodies = [*(each.body for each in group.reductions), *_stored_values(group)]
            fields["in"] = operand(bodies, {"columns": COLUMN, "rows": ROW})
        case None:
            kind, fields = "map", {"elements": group.rows}
            fields["in"] = operand(_stored_values(group), {"elements": ROW})
        case _:
            raise NotImplementedError(f"{type(node).__name__} has no name in tunings")
    if node:
        fields["epilogue"] = _epilogue(group, node.output.size)
    fields["out"] = _listed(_tensor(store.tensor) for store in group.stores)
    return " ".join([target.name, kind, *(f"{name}={value}" for name, value in fields.items())])


def _epilogue(group: Group, results: int) -> str:
    values = _stored_values(group)
    if sizes := [load.tensor.size for load in _value_loads(values)]:
        return "residual" if max(sizes) >= results else "bias"
    primitives = {term.primitive for term in walk(values) if isinstance(term, Apply)}
    return "activation" if primitives.difference(_ROUNDINGS) else "none"


def _stored_values(group: Group) -> list[Expr]:
    return [store.put.value for store in group.stores]


def _value_loads(roots: Iterable[Expr]) -> list[Load]:
    """Without those that only find a position, such as a gather's indices."""
    terms = walk(roots, enter=lambda term: not isinstance(term, Load | Index))
    return [term for term in terms if isinstance(term, Load)]


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{tensor.size}]"


def _listed(tensors: Iterable[str]) -> str:
    return "+".join(sorted(set(tensors))) or "none"
