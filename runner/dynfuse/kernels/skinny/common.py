"""What the kernels for products of a few vectors share. Each work-group streams its own rows of weights.

Rows go in pairs: those that one epilogue combines, or else any two. The sections' pairs are numbered in
one run, in which each section starts with a new work-group.
"""

import itertools
import textwrap
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from dynfuse.fusion.groups import COLUMN, ROW, Group, Store
from dynfuse.fusion.grow.skinny_bundles import Bundle
from dynfuse.ir.bounded import Bounded, highest, lowest
from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Symbol, Tensor, masked, select, within
from dynfuse.ir.index import Index, least, substitute, variable
from dynfuse.ir.skinny import (
    CHOICE,
    K_MULTIPLE,
    PRODUCTS,
    UNIT,
    Section,
    SkinnyProducts,
    WeightFormat,
    WeightRow,
)
from dynfuse.kernels.emit.block import Block, write_function
from dynfuse.kernels.emit.lanes import ceil_div, placed, placed_store, round_up, symbol
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.storage import decode, half_helper
from dynfuse.kernels.emit.types import LANE, bits_type, storage_type, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family, TilingT
from dynfuse.target import Target


class Pairs(NamedTuple):
    """A section over the variable `pair`, which may run past its end."""

    groups: int
    rows: list[WeightRow]
    #: Each with whether its unit exists.
    stores: list[tuple[Store, Expr]]


class SkinnyFamily(Family[TilingT]):
    """It also takes a contraction that fusion left alone, if that is skinny."""

    #: Whether a pair's two units come from the two halves of their section, on any device.
    has_pairs_apart: ClassVar[bool] = False

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        bundle = Bundle.of(group, target, constants)
        super().__init__((bundle and bundle.group()) or group, target, constants)
        self.vectors, self.k = self.group.rows, self.group.columns
        self.padded_k = round_up(self.k, K_MULTIPLE)

    @property
    def node(self) -> SkinnyProducts:
        assert isinstance(self.group.anchor, SkinnyProducts)
        return self.group.anchor

    def candidates(self) -> Iterator[TilingT]:
        return self.tilings() if isinstance(self.group.anchor, SkinnyProducts) else iter(())

    @abstractmethod
    def tilings(self) -> Iterator[TilingT]: ...

    @property
    def format(self) -> WeightFormat:
        return self.node.format

    @property
    def pair_counts(self) -> list[int]:
        return [ceil_div(each.units * each.products, 2) for each in self.node.sections]

    def weight_rows(self, writer: Writer) -> list[tuple[WeightRow, int]]:
        """Each product's row over UNIT, and how many units it has."""
        counts = (each.units for each in self.node.sections for _ in range(each.products))
        return [
            (self._streamed(writer, *each), each[1]) for each in zip(self.node.weights, counts, strict=True)
        ]

    def sections(
        self, writer: Writer, group_pairs: int, rows: Sequence[WeightRow] = (), lanes: int = 1
    ) -> list[Pairs]:
        """`rows` replace the `weight_rows`. With `lanes`, the stores are vectors of adjacent pairs."""
        weights = iter(rows or [row for row, _ in self.weight_rows(writer)])
        stores, found = iter(self.group.stores), []
        for section, count in zip(self.node.sections, self.pair_counts, strict=True):
            pair = variable("pair", round_up(count, group_pairs))
            own = list(itertools.islice(weights, section.products))
            own_stores = list(itertools.islice(stores, section.stores))
            placed_rows = [
                row.placed({UNIT: least(unit, section.units - 1)})
                for unit in self._units(section, pair, count)
                for row in own
            ]
            placed_stores = []
            for position, unit in enumerate(self._units(section, pair // lanes, count // lanes)):
                at = {UNIT: least(unit, section.units // lanes - 1) * lanes + variable(LANE, lanes)}
                exists = within([unit, pair // lanes], (section.units // lanes, count // lanes))
                result: dict[Expr, Expr] = {
                    product: symbol(PRODUCTS[position + member].name, product, lanes > 1)
                    for member, product in enumerate(PRODUCTS[: section.products])
                }
                placed_stores += [(placed_store(each, at, result), exists) for each in own_stores]
            found.append(Pairs(ceil_div(count, group_pairs), placed_rows, placed_stores))
        return found

    def _units(self, section: Section, pair: Index, count: int) -> list[Index]:
        if section.products == 2:
            return [pair]
        # A CPU's prefetcher follows two long runs of memory, but not two rows at a time in one.
        # A batch's epilogue needs adjacent pairs to have adjacent units.
        return (
            [pair, pair + count] if self.target.is_cpu or self.has_pairs_apart else [pair * 2, pair * 2 + 1]
        )

    def _streamed(self, writer: Writer, weights: Expr, units: int) -> WeightRow:
        """Packed in the prepare stage, if they don't lie in rows already."""
        if (row := WeightRow.of(weights, self.k)) and row.format == self.format:
            return row
        shape = units, self.padded_k
        packed = writer.pack(
            shape, self.node.operand_dtype, lambda at: self.along_k(weights, {UNIT: at[0]}, at[1], 0)
        )
        row = WeightRow.of(packed.at([variable(UNIT, units), variable(COLUMN, shape[1])]), shape[1])
        assert row
        return row

    def along_k(self, body: Expr, values: dict[str, Index], k: Index, fill: Expr | float) -> Expr:
        inside = within([k], (self.k,))
        return select(inside, masked(substitute(body, {**values, COLUMN: k}), inside), fill)

    def write_hooks(
        self, writer: Writer, sections: Sequence[Pairs], group_pairs: int, width: int
    ) -> dict[str, Any]:
        """Returns what the templates need to call them. The vectors are loaded `width` elements at a time."""
        values = self.write_weight_hooks(writer, sections, group_pairs, width)
        self.write_epilogue(writer, sections, group_pairs)
        return values | {"identities": self.write_prologue(writer, width)}

    def write_epilogue(
        self, writer: Writer, sections: Sequence[Pairs], group_pairs: int, lanes: int = 1
    ) -> None:
        text = by_section(sections, [_stores(writer, each.stores, lanes) for each in sections], group_pairs)
        products = ", ".join(f"{value_type(DType.F32, lanes)} {each.name}" for each in PRODUCTS)
        writer.hook("epilogue", [ROW, "pair"], text, extra=products)

    def write_weight_hooks(
        self, writer: Writer, sections: Sequence[Pairs], group_pairs: int, width: int
    ) -> dict[str, Any]:
        own_group = self._write_choice(writer)
        for part, name in enumerate(["weight", *self.format.factors]):
            text = by_section(
                sections, [_row_starts(writer, each.rows, part) for each in sections], group_pairs
            )
            pointer = f"global const {storage_type(sections[0].rows[0].starts[part][0].dtype)} *"
            writer.hook(f"find_{name}s", ["pair", "member"], text, returns=pointer)
        own = self.format
        for name, factor in own.factors.items():
            stored, value = storage_type(factor.dtype), decode(writer, "bits", factor.dtype, 1)
            writer.helper("conversion", f"widen_{name}", stored=stored, value=value)
        if own.byte_float:
            _write_widening(writer, own.byte_float, width)
        return {
            "format": own,
            "dtype": self.node.operand_dtype,
            "width": width,
            **self._real_vectors(writer),
            "own_group": own_group,
            "skips_rows": self.node.work_varies,
            "weight_type": storage_type(own.dtype),
            "factor_types": {name: storage_type(each.dtype) for name, each in own.factors.items()},
            "widen_weights": half_helper(writer, "widen", own.dtype, width) if own.dtype.is_half else "",
        }

    def _write_choice(self, writer: Writer) -> str:
        """Work-groups take the choices in turn. Returns a work-group's number among those of its choice."""
        if self.node.choices == 1:
            return "get_group_id(0)"
        choices = f"(uint){writer.size(self.node.choices)}"
        writer.macro(CHOICE, f"((index_t)((uint)get_group_id(0) % {choices}))")
        return f"((uint)get_group_id(0) / {choices})"

    def _real_vectors(self, writer: Writer) -> dict[str, object]:
        """VECTORS is the most there may be. Loops end at the real count, or if unrolled skip the rest."""
        if self.node.needed_rows:
            block = Block(writer)
            block.add(f"return {block.value(self.node.needed_rows)};")
            writer.hook("needed_rows", [], block.take(), returns="index_t")
            return {"real_vectors": "needed", "if_real": " if (row < needed)"}
        if not isinstance(self.vectors, Bounded):
            return {"real_vectors": "VECTORS", "if_real": ""}
        count = writer.size(self.vectors)
        return {"real_vectors": count, "if_real": f" if (row < {lowest(self.vectors)} || row < {count})"}

    def write_prologue(self, writer: Writer, width: int) -> list[str]:
        """`load_vector`, and for each reduction `load_terms` and `combine`. Returns their identities."""
        k = lanes_of("piece", self.padded_k // width, width)
        totals: dict[Expr, Expr] = {}

        def write_load(name: str, body: Expr, fill: Expr | float) -> None:
            block = Block(writer, width)
            block.add(f"return {block.vector(self.along_k(placed(body, {}, totals), {}, k, fill))};")
            writer.hook(
                name, [ROW, "piece"], block.take(), value_type(DType.F32, width), "const float *totals"
            )

        identities = [each.combiner.identity(DType.F32) for each in self.group.reductions]
        for level, (reduction, identity) in enumerate(zip(self.group.reductions, identities, strict=True)):
            write_load(f"load_terms{level}", reduction.body, identity)
            totals[reduction.result] = symbol(f"totals[{level}]", identity, is_vector=False)
            for name, lanes in ((f"combine{level}", 1), (f"combine{level}_lanes", width)):
                a, b = (symbol(each, identity, lanes > 1) for each in "ab")
                write_function(writer, name, [a, b], reduction.combiner.combine(a, b), lanes)
        write_load("load_vector", self.node.vector, 0)
        return list(map(Block(writer).value, identities))

    def defines(self, width: int) -> dict[str, int]:
        return {"VECTORS": highest(self.vectors), "WIDTH": width, "PIECES": self.padded_k // width}


def by_section(sections: Sequence[Pairs], bodies: Sequence[str], group_pairs: int) -> str:
    """Statements that run the body of the section that `pair` is in, and count `pair` from its start."""
    *earlier, text = bodies
    for section, body in reversed(list(zip(sections, earlier, strict=False))):
        count = section.groups * group_pairs
        text = (
            f"if (pair < {count}) {{\n{textwrap.indent(body, '  ')}\n}} else {{\n"
            + textwrap.indent(f"pair -= {count};\n{text}", "  ")
            + "\n}"
        )
    return text


def _write_widening(writer: Writer, own: CodeFormat, width: int) -> None:
    block, codes = Block(writer, width), Symbol("codes", DType.U8, frozenset([LANE]))
    block.names[codes] = block.unpacked(codes, "bits")
    block.add(f"return {block.value(own.decoded(codes))};")
    bits = bits_type(DType.U8, width)
    writer.helper("widening", "widen_byte_floats", bits=bits, width=width, body=block.take())


def _row_starts(writer: Writer, rows: Sequence[WeightRow], part: int) -> str:
    block = Block(writer)
    first, second = (
        f"{writer.argument(tensor)} + ({block.value(offset)})"
        for tensor, offset in (row.starts[part] for row in rows)
    )
    block.add(f"return member == 0 ? {first} : {second};")
    return block.take()


def _stores(writer: Writer, stores: Sequence[tuple[Store, Expr]], lanes: int) -> str:
    block = Block(writer, lanes)
    if lanes > 1:  # No load can move ahead of a store, so each would wait for memory in turn.
        for store, _ in stores:
            block.value(store.put.value)
    for store, exists in stores:
        block.store(store, exists)
    return block.take()
