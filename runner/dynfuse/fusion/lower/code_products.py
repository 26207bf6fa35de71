"""Lets a product of two 8-bit operands multiply their codes. Scales and zero points move to a map after it.

With zero points za and zb, the sum of (a - za)(b - zb) is that of ab, less za times the sum of b - zb, less
zb times the sum of a. Those two are sums of rows, which the prepare stage makes for constant weights.
"""

from collections.abc import Container
from dataclasses import replace
from functools import reduce

from dynfuse.fusion.lower.code_operands import CodeOperand, OperandReader
from dynfuse.fusion.lower.editor import NodeEditor
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.reasons import Reason
from dynfuse.graph.model import Graph
from dynfuse.ir.anchors import Contraction, Window
from dynfuse.ir.bounded import highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Apply, Expr, Load, cast, conjuncts, run_time_sizes, select, within
from dynfuse.ir.index import Indices
from dynfuse.ir.nodes import Anchor, Combiner, Map, Node, axes
from dynfuse.ir.primitives import Primitive


def with_codes_multiplied(lowered: NodeGraph, graph: Graph) -> NodeGraph:
    editor, copies = NodeEditor(lowered, graph), dict[str, Reason]()
    for name, node in lowered.nodes.items():
        if isinstance(node, Contraction | Window) and node.output.dtype in (DType.F32, DType.I32):
            build, reader = editor.builder(node), OperandReader(lowered)
            if result := _multiplied(build, reader, node):
                editor.put(Map(node.output, _with_factor_prepared(build, node, result, editor.constants)))
                views, editor.absorbed[name] = (*editor.absorbed[name], *reader.inlined), ()
                for each in build.nodes:
                    is_product = isinstance(each, Anchor)
                    editor.insert([each], node, not is_product and _is_constant(each, editor.constants))
                    editor.absorbed[each.output.name] = views if is_product else ()
                copies.update((tensor.name, Reason.FASTER_TO_READ) for tensor in build.materialized)
    edited = editor.finish()
    return replace(edited, stored=edited.stored.union(copies), barriers={**edited.barriers, **copies})


def _is_constant(node: Node, constants: Container[str]) -> bool:
    is_sized = run_time_sizes(*node.expressions, *node.output.shape, node.terms)
    return not is_sized and all(name in constants for name in node.inputs)


def _with_factor_prepared(build: NodeBuilder, node: Node, result: Expr, constants: Container[str]) -> Expr:
    """Two constant scales are multiplied once, and not again in every tile."""
    match result:
        case Apply(Primitive.MUL, _, (total, Apply(Primitive.MUL) as factor)) if len(factor.variables) == 1:
            sizes = node.output.shape
            shape = tuple(size if f"i{axis}" in factor.variables else 1 for axis, size in enumerate(sizes))
            if _is_constant(Map(replace(node.output, shape=shape), factor), constants):
                return total * build.map(shape, factor.dtype, lambda _: factor).broadcast_at(axes(sizes))
    return result


def _multiplied(build: NodeBuilder, reader: OperandReader, node: Contraction | Window) -> Expr | None:
    """One element of the node's result, in terms of the nodes that this adds to `build`."""
    match node:
        case (
            Contraction(a=left, b=right)
            | Window(body=Apply(Primitive.MUL, _, (left, right)), combiner=Combiner.SUM)
        ):
            a, b = reader.operand(left), reader.operand(right)
        case _:
            return None
    if a and b and not (a.format.is_float or b.format.is_float):
        return _scaled(cast(_integer_sums(build, node, a, b), node.output.dtype), a, b)
    if isinstance(node, Window):
        return None
    if a and b and a.format.is_float and b.format.is_float:
        # f16 holds both formats, for a device that can't multiply them as they are.
        return _scaled(_summed(build, replace(node, a=a.code, b=b.code, operand_dtype=DType.F16)), a, b)
    if (plain := a or b) and plain.scale and not plain.zero:
        # The other operand may have scales for blocks along K, which stay in the product.
        code = plain.format.decoded(select(plain.mask, plain.byte, 0), DType.F32)
        product = replace(node, a=code) if a else replace(node, b=code)
        return _scaled(_summed(build, product), plain) if product.codes and not (a and b) else None
    return None


def _scaled(total: Expr, *operands: CodeOperand) -> Expr:
    scales = [each.scale for each in operands if each.scale]
    return total * reduce(Expr.__mul__, scales) if scales else total


def _summed(build: NodeBuilder, product: Node, dtype: DType = DType.F32) -> Expr:
    shape = product.output.shape
    return build.add(replace(product, output=build.tensor(shape, dtype))).at(axes(shape))


def _integer_sums(build: NodeBuilder, node: Contraction | Window, a: CodeOperand, b: CodeOperand) -> Expr:
    """They are exact, except that a product whose result is i32 wraps, as any such product does."""
    fits = node.output.dtype is DType.I32 or highest(node.terms) * a.reach * b.reach <= DType.I32.highest
    dtype = DType.I32 if fits else DType.I64
    left, right = (cast(each.centred, dtype) for each in (a, b))
    if isinstance(node, Window):
        return _summed(build, replace(node, body=left * right), dtype)
    if not fits or any(_has_wrong_padding(each) and not _can_be_padded(each) for each in (a, b)):
        return _summed(build, replace(node, a=left, b=right, operand_dtype=dtype), dtype)
    a, b = (_from_padded_copy(build, each) if _has_wrong_padding(each) else each for each in (a, b))
    total = _summed(build, replace(node, a=a.code, b=b.code, operand_dtype=dtype), dtype)
    if a.zero:
        sums = _row_sums(build, node, b.code)
        total -= cast(a.zero, dtype) * (sums - cast(b.zero, dtype) * node.k if b.zero else sums)
    return total - cast(b.zero, dtype) * _row_sums(build, node, a.code) if b.zero else total


def _row_sums(build: NodeBuilder, node: Contraction, code: Expr) -> Expr:
    shape = tuple(size if f"i{axis}" in code.variables else 1 for axis, size in enumerate(node.output.shape))
    sums = build.once(
        (code, shape, node.k),
        lambda: build.reduce(Combiner.SUM, shape, (node.k,), DType.I32, lambda *_: code),
    )
    return sums.broadcast_at(axes(node.output.shape))


def _has_wrong_padding(operand: CodeOperand) -> bool:
    """Tiles are padded with the code 0, which isn't the value 0 if there is a zero point."""
    return operand.zero is not None and operand.mask is not TRUE


def _can_be_padded(operand: CodeOperand) -> bool:
    """Whether it is padded just where it leaves its tensor, and one code stands for 0 everywhere."""
    load, zero = operand.byte, operand.zero
    if not (isinstance(load, Load) and zero and zero.dtype is load.dtype) or zero.variables:
        return False
    return {*conjuncts(operand.mask)} == {*conjuncts(within(load.indices, load.tensor.shape))}


def _from_padded_copy(build: NodeBuilder, operand: CodeOperand) -> CodeOperand:
    load, zero = operand.byte, operand.zero
    assert isinstance(load, Load) and zero
    starts = [index.low for index in load.indices]
    shape = tuple(index.high - index.low + 1 for index in load.indices)

    def element(at: Indices) -> Expr:
        return load.tensor.padded_at([index + start for index, start in zip(at, starts, strict=True)], zero)

    copy = build.once((load.tensor, zero, *starts, *shape), lambda: build.map(shape, load.dtype, element))
    build.materialized.add(copy)
    return replace(operand, byte=copy.at([index - index.low for index in load.indices]), mask=TRUE)
