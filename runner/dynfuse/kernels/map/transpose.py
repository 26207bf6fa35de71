"""A map whose loads run across the order of its stores. They pass through a tile.

The domain is seen as `outer` by `slow` by `fast`. The stores are contiguous along `fast`, and the crossing
loads along `slow`. Each side has vectors of its own, as wide as its alignment allows.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from dynfuse.fusion.groups import ROW, Group, Store
from dynfuse.ir.bounded import Bounded, is_multiple, lowest, typical
from dynfuse.ir.digits import Digit, digit_of
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Load, NonNegative, Put, Symbol, Tensor, cast, conjuncts, loads
from dynfuse.ir.index import Index, flatten, substitute, variable
from dynfuse.ir.terms import Term, rewrite, walk
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.cpu_columns import column_reader
from dynfuse.kernels.emit.lanes import (
    ceil_div,
    even_side,
    first_step,
    lanes_from,
    longest_side,
    natural_width,
    placed_store,
    power_of_two_above,
    power_of_two_below,
    stores_at,
    width_along,
)
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.map.family import widest_access
from dynfuse.target import Target

_AXES = ("outer", "slow", "fast")
_MOST_TILES, _ELEMENTS_PER_ITEM = 4, 16
#: Of all a work-group's tiles. Several work-groups then fit on a compute unit.
_TILE_BYTES = 16 << 10
#: The cache serves a gather from a smaller matrix than this, unless both its sides are `_LONG`.
_LEAST_ELEMENTS, _LONG = 1024, 8


@dataclass(frozen=True, kw_only=True)
class TransposeTiling:
    #: Along `slow`.
    tile: int
    threads: int
    tile_fast: int = 32
    load_width: int = 1
    store_width: int = 1


class _Transpose(Family[TransposeTiling]):
    template: ClassVar[str]

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        by_size = sorted(group.loads, key=lambda load: -typical(load.tensor.size))
        self._digit = next(filter(None, (_crossing_digit(load, group.rows) for load in by_size)), None)

    @cached_property
    def _shape(self) -> tuple[int, int, int]:
        assert self._digit
        return _shape_around(self._digit, self.group.rows)

    @cached_property
    def _stores(self) -> list[Store]:
        return stores_at(self.group, flatten([*map(variable, _AXES, self._shape)], self._shape))

    @cached_property
    def _tiled(self) -> list[Expr]:
        """The largest terms that read across the stores' order and never along it. Each gets a tile."""
        values = [store.value for store in self._stores]
        crossing, direct = set[Term](), set[Term]()
        for term in walk(values):
            if isinstance(term, Load) and {"slow", "fast"} <= term.offset.variables:
                (crossing if _crosses(term) else direct).add(term)
            elif isinstance(term, Put) or not direct.isdisjoint(term.children):
                direct.add(term)
            elif not crossing.isdisjoint(term.children):
                (crossing if isinstance(term, Expr) else direct).add(term)
        terms = walk(values, lambda term: term not in crossing)
        return [term for term in terms if term in crossing and isinstance(term, Expr)][:_MOST_TILES]

    @abstractmethod
    def _lanes(self, axis: str, width: int) -> dict[str, Index]:
        """The elements of the vector that a hook's index along one axis names."""

    def _sides(self, tiling: TransposeTiling) -> tuple[int, int]:
        """Of a tile, along `slow` and along `fast`."""
        return tiling.tile, tiling.tile_fast

    def _layout(self, tiling: TransposeTiling) -> dict[str, int]:
        """The template's constants that say where an element is in a tile."""
        return {}

    def _helpers(self, writer: Writer, kept: list[Expr], width: int) -> dict[str, list[str]]:
        """The names of the functions that the template needs to read tiles of these terms."""
        return {}

    def write(self, writer: Writer, tiling: TransposeTiling) -> KernelCode:
        (outer, slow, fast), load_width, store_width = self._shape, tiling.load_width, tiling.store_width
        # A bool is 1 in a scalar and -1 in a vector, so it travels as an int.
        kept = [cast(term, DType.I32) if term.dtype is DType.BOOL else term for term in self._tiled]
        for position, term in enumerate(kept):
            block = Block(writer, load_width)
            block.add(f"return {block.vector(substitute(term, self._lanes('slow', load_width)))};")
            writer.hook(f"load{position}", _AXES, block.take(), returns=value_type(term.dtype, load_width))

        lanes = frozenset([LANE] if store_width > 1 else [])
        names = [Symbol(f"transposed{position}", term.dtype, lanes) for position, term in enumerate(kept)]
        read: dict[Term, Term] = {
            term: cast(name, term.dtype) for term, name in zip(self._tiled, names, strict=True)
        }
        block = Block(writer, store_width)
        for store in self._stores:
            value = rewrite(store.value, lambda term: read.get(term, term), lambda term: term not in read)
            block.store(placed_store(replace(store, value=value), self._lanes("fast", store_width), {}))
        extra = ", ".join(f"{value_type(name.dtype, store_width)} {name.name}" for name in names)
        writer.hook("compute", _AXES, block.take(), extra=extra)

        tile_slow, tile_fast = self._sides(tiling)
        tiles = outer * ceil_div(slow, tile_slow) * ceil_div(fast, tile_fast)
        defines = {"THREADS": tiling.threads, "SLOW": slow, "FAST": fast}
        defines |= {"TILE_SLOW": tile_slow, "TILE_FAST": tile_fast}
        defines |= {"LOAD_WIDTH": load_width, "STORE_WIDTH": store_width, **self._layout(tiling)}
        vectors = f", x{load_width} to x{store_width}" if load_width * store_width > 1 else ""
        return writer.finish(
            self.template,
            Schedule(FamilyName.MAP, f"tiled {tiling.tile}x{tiling.tile_fast}{vectors}"),
            [Launch("run", tiles, tiling.threads)],
            {name: writer.size(number) for name, number in defines.items()},
            is_slow_shorter=typical(slow) < typical(fast),
            kinds=[value_type(term.dtype) for term in kept],
            **self._helpers(writer, kept, store_width),
        )


class CpuTranspose(_Transpose):
    """A tile stays in the L1 cache. Its vectors need no alignment, and only have to fit in it."""

    template = "map/transpose_cpu.cl"

    def candidates(self) -> Iterator[TransposeTiling]:
        # Each line that a gather across few channels touches serves several of its lanes.
        if not self._digit or typical(self._digit.base) < _LONG or not self._tiled:
            return
        _, slow, fast = self._shape
        if lowest(slow) < 4:  # A tile is read four columns at a time.
            return
        for side in (64, 32, 128):
            tile = _side(slow, max(side, 64 * 64 // typical(fast)))
            tile_fast = _side(fast, max(64, 64 * 64 // tile))
            load_width, store_width = (width_along(each, 16, self.target) for each in (slow, fast))
            yield TransposeTiling(
                tile=tile, threads=1, tile_fast=tile_fast, load_width=load_width, store_width=store_width
            )

    def _sides(self, tiling: TransposeTiling) -> tuple[int, int]:
        """Along a run-time size, the tiling says only how long a side may be."""
        slow, fast = (
            even_side(extent, most, 16) if isinstance(extent, Bounded) else most
            for extent, most in zip(self._shape[1:], super()._sides(tiling), strict=True)
        )
        return slow, fast

    def _lanes(self, axis: str, width: int) -> dict[str, Index]:
        # A side is the whole axis, or a multiple of every width.
        extent = self._shape[_AXES.index(axis)]
        return {axis: lanes_from(axis, extent, width, is_multiple(extent, width))}

    def _helpers(self, writer: Writer, kept: list[Expr], width: int) -> dict[str, list[str]]:
        return {"readers": [column_reader(writer, term.dtype, width) for term in kept if width >= 4]}


class GpuTranspose(_Transpose):
    template = "map/transpose.cl"

    @cached_property
    def _widths(self) -> tuple[int, int]:
        """Of the loads into the tiles, and of the stores."""
        _, slow, fast = self._shape
        limit, tiled = natural_width(self.group.tensors, self.target), loads(*self._tiled)
        crossing = [load for load in tiled if _crosses(load)]
        direct = [load for load in loads(*(store.value for store in self._stores)) if load not in tiled]
        load_width = widest_access([load.offset for load in crossing], "slow", slow, limit)
        tests = [test for load in crossing for test in conjuncts(load.mask) if isinstance(test, NonNegative)]
        while any(LANE in substitute(test, self._lanes("slow", load_width)).variables for test in tests):
            load_width //= 2
        offsets = [store.put.offset for store in self._stores] + [load.offset for load in direct]
        contiguous = [offset for offset in offsets if first_step(offset, "fast") == 1]
        return load_width, widest_access(contiguous, "fast", fast, limit)

    def candidates(self) -> Iterator[TransposeTiling]:
        if not self._digit or not self._tiled:
            return
        (_, slow, fast), (load_width, store_width) = self._shape, self._widths
        budget = min(_TILE_BYTES, self.target.local_memory // 2) // self._bytes_per_element
        # A small map needs smaller tiles to fill the device.
        area = power_of_two_below(
            min(budget, max(typical(self.group.rows) // (4 * self.target.compute_units), 1024))
        )
        # Longer runs of stores do better if they start inside sectors, or if 64 would split `slow` unevenly.
        is_uneven = not (is_multiple(slow, 64) and is_multiple(fast, 16))
        sides = (32, 64) if typical(slow) >= 64 and is_uneven else (64, 32)
        for elements, side in ((area, sides[0]), (area, sides[1]), (area // 2, 32)):
            tile = _side(
                slow, max(side if elements > 1024 else 32, elements // power_of_two_above(typical(fast)))
            )
            tile_fast = _side(fast, max(power_of_two_below(max(elements // tile, 1)), 16))
            threads = min(
                max(power_of_two_above(tile * tile_fast // _ELEMENTS_PER_ITEM), 64),
                self.target.max_work_group,
            )
            tiling = TransposeTiling(
                tile=tile,
                threads=threads,
                tile_fast=tile_fast,
                load_width=load_width,
                store_width=store_width,
            )
            if self.accepts(tiling):
                yield tiling

    @property
    def is_preferred(self) -> bool:
        """A small tile gains nothing if one vector spans `fast`, since a plain map's gathers coalesce."""
        _, slow, fast = map(typical, self._shape)
        return bool(fast > _LONG or slow * fast >= _LEAST_ELEMENTS)

    def accepts(self, tiling: TransposeTiling) -> bool:
        sides, widths = (tiling.tile, tiling.tile_fast), (tiling.load_width, tiling.store_width)
        fits = (
            width in (1, 2, 4, 8) and width <= widest and side > 0 and side % width == 0
            for side, width, widest in zip(sides, widths, self._widths, strict=True)
        )
        if not (0 < tiling.threads <= self.target.max_work_group and all(fits)):
            return False
        layout = self._layout(tiling)
        return layout["ROWS"] * layout["PITCH"] * self._bytes_per_element <= self.target.local_memory

    @property
    def _bytes_per_element(self) -> int:
        return sum(max(term.dtype.itemsize, 4) for term in self._tiled)

    def _lanes(self, axis: str, width: int) -> dict[str, Index]:
        return {axis: variable(axis, self._shape[_AXES.index(axis)] // width) * width + variable(LANE, width)}

    def _layout(self, tiling: TransposeTiling) -> dict[str, int]:
        """An odd pitch puts a column in different banks."""
        slow_skew, columns = _skewed(tiling.tile, tiling.load_width)
        fast_skew, rows = _skewed(tiling.tile_fast, tiling.store_width)
        return {"SLOW_SKEW": slow_skew, "FAST_SKEW": fast_skew, "ROWS": rows, "PITCH": columns | 1}


def _side(extent: int, wanted: int) -> int:
    return longest_side(extent, wanted, 16)


def _skewed(side: int, width: int) -> tuple[int, int]:
    """The padding after each 32 elements that puts a warp's vectors in different banks, and the new side."""
    skew = min(ceil_div(32, side // width), width // 2)
    return skew, side + (side - 1) // 32 * skew


def _shape_around(digit: Digit, rows: int) -> tuple[int, int, int]:
    return rows // (digit.base * digit.unit), digit.base, digit.unit


def _crosses(load: Load) -> bool:
    return "fast" in load.offset.variables and first_step(load.offset, "slow") == 1


def _crossing_digit(load: Load, rows: int) -> Digit | None:
    """The digit of the domain along which a large load is contiguous, if that is not the lowest."""
    if typical(load.tensor.size) < min(typical(rows) // 4, 4 * _LEAST_ELEMENTS):
        return None
    for digit in (digit_of(atom, weight) for atom, weight in load.offset.summands if weight == 1):
        if not digit or digit.unit == 1 or not is_multiple(rows, digit.unit * digit.base):
            continue
        shape = _shape_around(digit, rows)
        placed = substitute(load, {ROW: flatten([*map(variable, _AXES, shape)], shape)})
        _, slow, fast = map(typical, shape)
        is_large = min(slow, fast) >= _LONG or slow * fast >= _LEAST_ELEMENTS
        if is_large and isinstance(placed, Load) and _crosses(placed):
            return digit
    return None
