"""The matrices that contractions and attention multiply, and the hooks for their loads and results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from dynfuse.fusion.groups import Group, Store, anchor_result
from dynfuse.ir.anchors import Contraction, NamedAxes
from dynfuse.ir.bounded import is_multiple, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import (
    TRUE,
    Expr,
    Load,
    Tensor,
    loads,
    looks_up,
    masked,
    plain_load,
    run_time_sizes,
    select,
    within,
)
from dynfuse.ir.index import Index, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.quantized import Dequantized
from dynfuse.ir.terms import Term, rewrite
from dynfuse.kernels.emit.block import Block, labels_of
from dynfuse.kernels.emit.lanes import Strips, first_step, round_up, stores_at, symbol
from dynfuse.kernels.emit.matrix_instructions import MN_MAJOR_TYPES
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer

#: The batch, the index along M or N, and the index along K.
Position = tuple[Index, Index, Index]


@dataclass(frozen=True)
class Operand:
    """A batch of matrices over the variables `batch`, `mn` and `k`. `mn` runs along M in A, and N in B."""

    body: Expr
    batches: int
    mn: int
    k: int
    dtype: DType
    #: What the two indices are made of, such as a convolution's pixels and taps. They add no meaning.
    mn_axes: NamedAxes = ()
    k_axes: NamedAxes = ()

    @classmethod
    def of(cls, body: Expr, extents: Mapping[str, int], dtype: DType, *axes: NamedAxes) -> Self:
        """`extents` has the node's variables for the batch, M or N, and K, in that order."""
        values = dict(zip(extents, map(variable, ("batch", "mn", "k"), extents.values()), strict=True))
        batches, mn, k = extents.values()
        placed = substitute(unrounded(body, dtype), values)
        return cls(placed, batches if "i0" in body.variables else 1, mn, k, dtype, *axes)

    def at(self, batch: Index, mn: Index, k: Index) -> Expr:
        """Zero beyond the edges, whatever the prologue would make of it."""
        inside = within([mn, k], (self.mn, self.k))
        return select(inside, masked(substitute(self.body, {"batch": batch, "mn": mn, "k": k}), inside), 0)

    def labels(self, _batch: Index, mn: Index, k: Index) -> dict[Term, str]:
        """Names for the parts of `at`'s index arithmetic."""
        return labels_of(
            pair
            for index, axes in ((mn, dict(self.mn_axes)), (k, dict(self.k_axes)))
            for pair in zip(axes, unflatten(index, tuple(axes.values())), strict=True)
        )

    def write_load(self, writer: Writer, name: str, indices: list[str], at: Position, width: int) -> None:
        """The hook `load_NAME`, which returns `width` elements."""
        block = Block(writer, width, self.labels(*at))
        block.add(f"return {block.vector(self.at(*at))};")
        writer.hook(f"load_{name}", indices, block.take(), returns=value_type(self.body.dtype, width))

    @property
    def is_mn_major(self) -> bool:
        """Whether memory is contiguous along M or N, rather than along K."""
        if not (reads := loads(self.body)):
            return False
        offset = max(reads, key=lambda load: typical(load.tensor.size)).offset
        return 0 < abs(first_step(offset, "mn")) < abs(first_step(offset, "k"))

    @property
    def is_transposed(self) -> bool:
        """Whether tensor cores can take it MN-major as it is, which only 16-bit types allow."""
        return self.is_mn_major and self.dtype in MN_MAJOR_TYPES

    @property
    def is_im2col(self) -> bool:
        """Whether it repeats its source's elements, as a convolution's input does."""
        sizes = [typical(load.tensor.size) for load in loads(self.body)]
        return bool(2 * max(sizes, default=0) <= typical(self.batches * self.mn * self.k))

    def can_be_packed(self, constants: frozenset[Tensor]) -> bool:
        """A constant that is only rearranged, not repeated, as a convolution's input would be."""
        load = plain_load(self.body, any_fill=True)
        return (
            load is not None
            and all(each.tensor in constants for each in loads(load))
            and not run_time_sizes(self.body, self.batches, self.mn, self.k)
            and self.batches * self.mn * self.k <= 4 * load.tensor.size
        )

    def packed_k_major(self, writer: Writer, multiple: int) -> Self:
        shape = (self.batches, self.mn, round_up(self.k, multiple))
        packed = writer.pack(shape, self.dtype, lambda indices: self.at(*indices))
        return replace(self, body=packed.at(list(map(variable, ("batch", "mn", "k"), shape))), k=shape[2])

    def packed_in_panels(self, writer: Writer, panel: int) -> Self:
        """MN-major, in contiguous panels of this width."""
        padded = round_up(self.mn, panel)
        shape = (self.batches, padded // panel, self.k, panel)
        packed = writer.pack(shape, self.dtype, lambda at: self.at(at[0], at[1] * panel + at[3], at[2]))
        mn = variable("mn", padded)
        body = packed.at([variable("batch", self.batches), mn // panel, variable("k", self.k), mn % panel])
        return replace(self, body=body, mn=padded)


def unrounded(operand: Expr, dtype: DType) -> Expr:
    """A product may round its operands to `dtype` or not, so it need not when it widens quantised ones."""

    def widened(term: Term) -> Term:
        if isinstance(term, Dequantized) and term.stored is dtype:
            return term.stored_as(dtype.computed)
        return term

    return rewrite(operand, widened)


def contraction_operands(node: Contraction) -> tuple[Operand, Operand]:
    dtype = node.operand_dtype
    return operand_like(node, "a", node.a, dtype), operand_like(node, "b", node.b, dtype)


def byte_operands(node: Contraction) -> tuple[Operand, Operand]:
    """The raw bytes of its `codes`."""
    assert node.codes
    a, b = (each.byte for each in node.codes)
    return operand_like(node, "a", a, a.dtype), operand_like(node, "b", b, b.dtype)


def operand_like(node: Contraction, name: str, body: Expr, dtype: DType) -> Operand:
    """`body` is an expression of the same variables as the node's `a` or `b`, such as its codes."""
    batches, m, n = node.output.shape
    if name == "a":
        return Operand.of(body, {"i0": batches, "i1": m, "r0": node.k}, dtype, node.m_axes, node.k_axes)
    return Operand.of(body, {"i0": batches, "i2": n, "r0": node.k}, dtype, (), node.k_axes)


def write_epilogue(
    writer: Writer,
    group: Group,
    width: int,
    tile_m: int,
    tile_n: int,
    name: str = "epilogue",
    along_m: bool = False,
) -> None:
    """The hook `epilogue(batch, m, n_vector, result)`. It ignores what lies beyond the edges.

    With vectors `along_m`, it is `epilogue(batch, m_vector, n, result)`.
    """
    block = Block(writer, width)
    stores, exists = _epilogue_stores(group, width, tile_m, tile_n, along_m)
    # The compiler won't move these past a store, so each would wait for memory in turn.
    for load in loads(*(store.value for store in stores)):
        if load.tensor in group.overwritten:
            block.value(load)
    for store in stores:
        has_residual = any(load.variables >= set(_result_axes(along_m)) for load in loads(store.value))
        block.store(store, exists, is_eager=has_residual)
    assert group.anchor
    extra = f"{value_type(group.anchor.output.dtype, width)} result"
    writer.hook(name, ["batch", *_result_axes(along_m)], block.take(), extra=extra)


def width_along_m(group: Group) -> int:
    """If the epilogue's memory runs along M, as NCHW does, the width of its aligned vectors; otherwise 0."""
    assert group.anchor
    result = group.anchor.output

    def bytes_along_m(access: Store | Load) -> int:
        offset = access.put.offset if isinstance(access, Store) else access.offset
        along_m, along_n = (abs(first_step(offset, axis)) for axis in ("m", "n_vector"))
        if not (along_m and along_n):
            return 0
        elements: int = min(typical(access.tensor.size), typical(result.size))
        return elements * access.tensor.dtype.itemsize * (1 if along_m < along_n else -1)

    def is_aligned(width: int) -> bool:
        stores, _ = _epilogue_stores(group, width, width, 1, along_m=True)
        starts = (each.put.offset - variable(LANE, width) for each in stores)
        return any(LANE not in start.variables and start.alignment % width == 0 for start in starts)

    stores, _ = _epilogue_stores(group, 1, 1, 1)
    # Scattered stores cost more than scattered loads, which meet again in the L1 cache.
    reads = loads(*(each.value for each in stores))
    if 2 * sum(map(bytes_along_m, stores)) + sum(map(bytes_along_m, reads)) <= 0:
        return 0
    return next((width for width in (4, 2) if is_multiple(result.shape[1], width) and is_aligned(width)), 1)


def write_column_prefetch(writer: Writer, group: Group, width: int, tile_n: int) -> bool:
    """The hook `prefetch_columns(batch, n_vector, sink)`, if the epilogue reads a bias or the like."""
    block = Block(writer, width)
    stores, _ = _epilogue_stores(group, width, 1, tile_n)
    for load in loads(*(store.value for store in stores)):
        if load.mask is TRUE and "m" not in load.variables and not looks_up(load.offset):
            first = block.value(substitute(load.offset, {LANE: as_index(0)}))
            block.add(f"prefetch_async(sink, {writer.argument(load.tensor)} + ({first}));")
    if body := block.take():
        writer.hook("prefetch_columns", ["batch", "n_vector"], body, extra="local uint *sink")
    return bool(body)


def _result_axes(along_m: bool) -> tuple[str, str]:
    return ("m_vector", "n") if along_m else ("m", "n_vector")


def _epilogue_stores(
    group: Group, width: int, tile_m: int, tile_n: int, along_m: bool = False
) -> tuple[list[Store], Expr]:
    """Over the hook's variables, and whether those are within the edges."""
    assert group.anchor
    shape = batches, m, n = group.anchor.output.shape
    rows, columns = Strips(m, width if along_m else 1), Strips(n, 1 if along_m else width)
    counts = round_up(m, tile_m) // rows.size, round_up(n, tile_n) // columns.size
    row, column = map(variable, _result_axes(along_m), counts)
    offset = flatten([variable("batch", batches), rows.lanes(row), columns.lanes(column)], shape)
    result = anchor_result(group.anchor.output.dtype)
    stores = stores_at(group, offset, {result: symbol("result", result, width > 1)})
    return stores, rows.exists(row) & columns.exists(column)


def lanes_of(name: str, count: int, width: int) -> Index:
    """The elements of the vector that a variable below `count` names."""
    return variable(name, count) * width + variable(LANE, width)
