"""Stores that run across a row kernel's vectors pass through a tile in local memory, so that they coalesce.

The tile holds what a work-group computes in a few steps, as lines that are contiguous in the stored tensor.
Each lane of a vector goes to a line of its own, and the work-items then copy the lines out together.
"""

from dynfuse.fusion.groups import COLUMN, ROW, Store
from dynfuse.ir.bounded import is_multiple, lowest
from dynfuse.ir.expr import TRUE, non_negative
from dynfuse.ir.index import Index, as_index, substitute, variable
from dynfuse.kernels.emit import storage
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.cpu_columns import write_column_store
from dynfuse.kernels.emit.lanes import ceil_div, symbol, tight_width
from dynfuse.kernels.emit.types import LANE, bits_type, component, storage_type, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.row.layout import RowLayout

#: The widest access. Each vector's lines begin this much later than the last one's, in other banks.
SKEW_BYTES = 16


class StagedStore:
    def __init__(self, writer: Writer, store: Store, layout: RowLayout, name: str) -> None:
        self._writer, self._store, self._layout, self._name = writer, store, layout, name
        self._dtype = store.tensor.dtype
        self._rows = layout.rows_per_group * layout.rows.size
        self._columns = layout.staged_steps * layout.threads_per_row * layout.columns.size
        self._lines, self._length = (self._rows, self._columns)[:: 1 if layout.across_rows else -1]

    @property
    def declaration(self) -> str:
        size = self._place(as_index(self._lines), as_index(0)).constant
        return (
            f"local {storage_type(self._dtype)} {self._name}[{size}] __attribute__((aligned({SKEW_BYTES})));"
        )

    def put(self, block: Block, placed: Store) -> None:
        """Leave a work-item's vector of this step in the tile."""
        layout, dtype = self._layout, self._dtype
        row = variable("row_strip", layout.blocks * layout.rows_per_group) % layout.rows_per_group
        column = variable("tile_step", layout.staged_steps) * layout.threads_per_row
        column += variable("row_thread", layout.threads_per_row)
        strip, position = (row, column) if layout.across_rows else (column, row)
        bits = storage.encode(self._writer, block.vector(placed.value), dtype, layout.width)
        elements, start = f"for_{self._name}", block.value(self._place(strip * layout.width, position))
        block.add(
            f"const {storage_type(dtype, layout.width)} {elements} = "
            f"{storage.as_elements(bits, dtype, layout.width)};"
        )
        for lane in range(layout.width):
            block.add(
                f"{self._name}[{start} + {lane * self._length}] = {component(elements, lane, layout.width)};"
            )

    def copy_out(self) -> tuple[int, str]:
        """How many rounds empty the tile, and the statements of one, with the widest aligned vectors."""
        layout, dtype, width = self._layout, self._dtype, SKEW_BYTES // self._dtype.itemsize
        while width > 1 and not self._is_aligned(width):
            width //= 2
        rounds, line, position = self._share(width)
        row, column = self._element(line, position)
        exists = non_negative(self._lines - 1 - line)
        exists &= non_negative(layout.rows.extent - 1 - row) & non_negative(
            layout.columns.extent - 1 - column
        )
        block = Block(self._writer)
        offset = block.value(substitute(self._store.offset, {ROW: row, COLUMN: column}))
        source = f"{self._name} + ({block.value(self._place(line, position))})"
        bits = f"*(local const {bits_type(dtype, width)} *)({source})"
        pointer = f"{self._writer.argument(self._store.tensor, written=True)} + ({offset})"
        guard = "" if exists is TRUE else f"if ({block.value(exists)}) "
        block.add(guard + storage.write_vector(pointer, bits, dtype, width, is_aligned=True))
        return rounds, block.take()

    def _place(self, line: Index, position: Index) -> Index:
        skew = SKEW_BYTES // self._dtype.itemsize
        return line * self._length + line // self._layout.width * skew + position

    def _share(self, width: int) -> tuple[int, Index, Index]:
        """The rounds, and the line and the position in it of a work-item's vector in each."""
        threads, per_line = self._layout.threads, self._length // width
        rounds = ceil_div(self._lines * per_line, threads)
        vector = variable("round", rounds) * threads + variable("thread", threads)
        return rounds, vector // per_line, vector % per_line * width

    def _element(self, line: Index, position: Index) -> tuple[Index, Index]:
        """The row and the column of a place in the tile."""
        layout, tiles = self._layout, self._layout.steps // self._layout.staged_steps
        row, column = (line, position) if layout.across_rows else (position, line)
        tile = variable("split", layout.splits) * tiles + variable("tile", tiles)
        return variable("block", layout.blocks) * self._rows + row, tile * self._columns + column

    def _is_aligned(self, width: int) -> bool:
        layout, lane = self._layout, variable(LANE, width)
        name, extent = (COLUMN, layout.columns.extent) if layout.across_rows else (ROW, layout.rows.extent)
        if not is_multiple(extent, width) or self._length % width:
            return False
        start = (
            substitute(self._store.offset, {name: variable("strip", extent // width) * width + lane}) - lane
        )
        return LANE not in start.variables and start.alignment % width == 0


class CpuStagedStore:
    """On a CPU, the tile is a work-item's own, and has its vector of rows for each step."""

    def __init__(self, writer: Writer, store: Store, layout: RowLayout, name: str) -> None:
        self._writer, self._store, self._layout, self._name = writer, store, layout, name
        self._dtype = store.value.dtype

    @property
    def declaration(self) -> str:
        size = self._layout.staged_steps * self._layout.width
        return f"{value_type(self._dtype)} {self._name}[{size}] __attribute__((aligned(64)));"

    def put(self, block: Block, placed: Store) -> None:
        block.add(f"vstore{block.width}({block.vector(placed.value)}, tile_step, {self._name});")

    def copy_out(self) -> tuple[int, str]:
        """A round takes four rows."""
        layout, function, size = self._layout, f"store_{self._name}", self._layout.staged_steps
        width = tight_width(min(size, lowest(layout.columns.extent)))
        write_column_store(self._writer, function, ["row_strip"], self._dtype, width, self._write_hook)
        first = f"split * {self._writer.size(layout.steps)} + tile * {size}"
        count = f"min({self._writer.size(layout.columns.extent)} - ({first}), (index_t){size})"
        source = f"{self._name} + round * 4, {layout.width}"
        return (
            layout.width // 4,
            f"{function}(ARGUMENTS, row_strip, {first}, {count}, round * 4, 4, {source});",
        )

    def _write_hook(self, name: str, width: int) -> None:
        layout, block = self._layout, Block(self._writer, width)
        strip = variable("row_strip", layout.blocks * layout.rows_per_group)
        row = layout.rows.start(strip) + variable("line", layout.width)
        column = variable("column", layout.columns.extent - width + 1) + variable(LANE, width)
        offset = substitute(self._store.offset, {ROW: row, COLUMN: column})
        value = symbol("value", self._store.value, width > 1)
        block.store(Store(self._store.tensor, offset, value), layout.rows.exists(strip))
        extra = f"{value_type(self._dtype, width)} value"
        self._writer.hook(name, ["row_strip", "column", "line"], block.take(), extra=extra)
