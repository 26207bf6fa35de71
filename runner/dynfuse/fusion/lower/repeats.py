"""Work on an upsampled tensor is done before the upsampling, once for each distinct element."""

from collections.abc import Container
from dataclasses import replace

from dynfuse.ir.bounded import typical
from dynfuse.ir.digits import ignored_digits
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Expr, Tensor
from dynfuse.ir.index import Indices, substitute, variable
from dynfuse.ir.nodes import Combiner, Map, Node, Reduce, axes, axis_names

#: Less work than this would not repay the launch that the upsampling may then need.
_LEAST_TERMS = 1 << 16


def without_repeats(node: Node, distinct: Container[str]) -> list[Node]:
    """Smaller nodes, and last a view that repeats their result; none if that saves nothing.

    A reader of the `distinct` tensors that earlier calls made follows them, so that it can join their group.
    """
    output = node.output
    is_worthwhile = typical(output.size * node.terms) >= _LEAST_TERMS or any(
        each in distinct for each in node.inputs
    )
    if not (isinstance(node, Map | Reduce) and node.loads and is_worthwhile):
        return []
    body, at = _distinct(node.body, node, output.shape, "i")
    name, made_for = f"{output.name}#distinct", output.made_for or output.name
    small = Tensor(name, _shape_of(at), output.dtype, made_for=made_for)
    smaller, view = replace(node, output=small, body=body), Map(output, small.at(at))
    if isinstance(smaller, Reduce) and (smaller.is_selection or smaller.combiner is Combiner.SUM):
        body, reduced = _distinct(body, node, smaller.extents, "r")
        smaller = replace(smaller, body=body, extents=_shape_of(reduced))
    if smaller.body is node.body:
        return []
    if smaller.is_selection or smaller.terms == node.terms:
        return [smaller, view]
    sums = replace(small, name=f"{name}#sums", dtype=small.dtype.computed)
    scaled = Map(small, sums.at(axes(small.shape)) * (node.terms // smaller.terms))
    return [replace(smaller, output=sums), scaled, view]


def _distinct(body: Expr, node: Node, shape: Shape, prefix: str) -> tuple[Expr, Indices]:
    """`body` without the digits of its axes that it ignores, and each new index in terms of the old one.

    An axis that is ignored whole stays, since a broadcast joins its producer's group as it is.
    """
    largest, at = max(node.loads, key=lambda load: typical(load.tensor.size)), list(axes(shape, prefix))
    for axis, (name, extent) in enumerate(zip(axis_names(len(shape), prefix), shape, strict=True)):
        digits = ignored_digits(largest.offset, name, extent) if name in largest.offset.variables else []
        for unit, base in reversed(digits):
            kept = variable(name, extent // base)
            old = (kept // unit * base + variable("repeat", base)) * unit + kept % unit
            if "repeat" not in (smaller := substitute(body, {name: old})).variables:
                body, extent = smaller, extent // base
                at[axis] = at[axis] // (unit * base) * unit + at[axis] % unit
    return body, tuple(at)


def _shape_of(at: Indices) -> Shape:
    return tuple(index.high + 1 for index in at)
