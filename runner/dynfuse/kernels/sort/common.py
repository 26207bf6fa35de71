"""What the sorts share: rows of entries, and the hooks that make them and take them."""

from collections.abc import Mapping, Sequence
from typing import Any

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import Sort
from dynfuse.ir.bounded import highest, typical
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Rows, stores_at, symbol
from dynfuse.kernels.emit.types import value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family, TilingT
from dynfuse.target import Target


class SortFamily(Family[TilingT]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Sort)
        self.node = group.anchor
        self.rows = Rows(self.node.output.shape, self.node.axis)
        self.row_count = self.rows.outer * self.rows.inner
        self.length, self.kept = self.node.length, self.rows.length
        self.typical_rows, self.typical_length = typical(self.row_count), typical(self.length)
        self.longest, self.most_kept = highest(self.length), highest(self.kept)
        self.words = 2 if self.node.bits > 64 else 1
        self.entry_bytes = self.words * self.node.output.dtype.itemsize

    def scratch(self, writer: Writer, length: int) -> str:
        """Room for `length` entries of each row."""
        return writer.scratch("entries", (self.row_count, length, self.words), self.node.output.dtype).name

    def finish(
        self,
        writer: Writer,
        template: str,
        details: str,
        launches: Sequence[Launch],
        defines: Mapping[str, int],
        **values: Any,
    ) -> KernelCode:
        self._write_hooks(writer)
        sizes = {"ROWS": self.row_count, "LENGTH": self.length, "KEPT": self.kept, **defines}
        return writer.finish(
            template,
            Schedule(FamilyName.SORT, details),
            launches,
            {name: writer.size(size) for name, size in sizes.items()},
            word=value_type(self.node.output.dtype),
            is_wide=self.words > 1,
            **values,
        )

    def _write_hooks(self, writer: Writer) -> None:
        node, rows, row = self.node, self.rows, variable("row", self.row_count)
        outer, inner = row // rows.inner, row % rows.inner
        block = Block(writer)
        words = [
            block.value(rows.element(word, outer, variable("column", self.length), inner))
            for word in (node.entry, node.upper)[: self.words]
        ]
        block.add(f"return (entry_t)({', '.join(words)});")
        writer.hook("load", ["row", "column"], block.take(), returns="entry_t")

        block, result = Block(writer), anchor_result(node.output.dtype)
        entry = symbol("entry.x" if self.words > 1 else "entry", result, False)
        offset = rows.offset(outer, variable("rank", self.kept), inner)
        for store in stores_at(self.group, offset, {result: entry}):
            block.store(store)
        writer.hook("store", ["row", "rank"], block.take(), extra="entry_t entry")
