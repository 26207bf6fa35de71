"""A row group as passes over the row, one for each of its levels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from dynfuse.fusion.groups import COLUMN, ROW, Group, Reduction, Store
from dynfuse.ir.bounded import Bounded, highest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Constant, Expr, Symbol, Tensor, loads, looks_up, non_negative, select
from dynfuse.ir.index import Index, as_index, least, substitute, variable
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.terms import Term, walk
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.bands import bands_of
from dynfuse.kernels.emit.block import Block, write_function
from dynfuse.kernels.emit.lanes import ceil_div, placed, placed_store, real_first_step, symbol
from dynfuse.kernels.emit.types import LANE, component, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.row.layout import RowLayout
from dynfuse.kernels.row.levels import level_of, levels_of, summarized_sums
from dynfuse.kernels.row.staging import CpuStagedStore, StagedStore
from dynfuse.kernels.row.summarizer import Summarizer

#: Elements that a summary takes in at once, and the steps that it does where each lane has its own.
_CHUNK = 16
_CHUNK_OF_VECTORS = 4
#: A split row's summaries pass through memory, which pays only if each stands for many elements.
_FEWEST_SUMMARIZED = 32
#: Rounding errors grow with a running sum's length, so a longer one adds up blocks of steps first.
_LONGEST_PLAIN_SUM = 512
_SUM_BLOCK = 64
MOST_STREAMS, _STEPS_AHEAD = 64, 8


@dataclass(frozen=True)
class _Total:
    """For the template: how one reduction is finished among the work-items of its row."""

    name: str
    kind: str
    combine: str
    own_partial: str
    shuffles: bool
    #: The type of a lane, if neighbouring rows still have to combine their parts.
    interleaved_kind: str = ""


@dataclass
class _Loop:
    """For the template: statements before a loop, its body, and what follows from it."""

    before: str
    #: As `Writer.size` gives it.
    steps: int | str = 0
    body: str = ""
    totals: list[_Total] = field(default_factory=list)
    waits_for_splits: bool = False
    #: A variable that is true where a summary has done the loop's work.
    unless: str = ""
    #: For each staged store, the rounds that empty its tile, and the statements of one.
    copies: list[tuple[int, str]] = field(default_factory=list)
    is_reversed: bool = False


def write_passes(writer: Writer, group: Group, layout: RowLayout, staged: Sequence[Store]) -> KernelCode:
    passes = _Passes(writer, group, layout, staged)
    entries = passes.split() if layout.splits > 1 else [(1, passes.whole())]
    launches = [
        Launch(f"run{position or ''}", layout.blocks * splits, layout.threads)
        for position, (splits, _) in enumerate(entries)
    ]
    details = f"x{layout.width}, {layout.threads_per_row} to a row"
    details += "" if layout.keeps_row or layout.splits > 1 else ", streamed"
    details += ", online" if passes.summarizer.partial_sums else ""
    details += f", {layout.interleave} interleaved" if layout.interleave > 1 else ""
    details += ", staged" if staged else ""
    schedule = Schedule(FamilyName.COLUMN if layout.across_rows else FamilyName.ROW, details, layout.splits)
    return writer.finish(
        "row/row.cl",
        schedule,
        launches,
        {
            "THREADS": layout.threads,
            "THREADS_PER_ROW": layout.threads_per_row,
            "ROWS_PER_GROUP": layout.rows_per_group,
            "BLOCKS": writer.size(layout.blocks),
        },
        layout=layout,
        tile_count=writer.size(layout.steps // layout.staged_steps) if staged else 0,
        tiles=[tile.declaration for tile in passes.tiles.values()],
        bands=bands_of(group, writer, layout.rows_per_group * layout.rows.size),
        entries=[(launch.entry, loops) for launch, (_, loops) in zip(launches, entries, strict=True)],
    )


class _Passes:
    def __init__(self, writer: Writer, group: Group, layout: RowLayout, staged: Sequence[Store]) -> None:
        self.writer, self.layout = writer, layout
        self.row_thread = variable("row_thread", layout.threads_per_row)
        self.split_index = variable("split", layout.splits)
        self.row_strip = variable("row_strip", layout.blocks * layout.rows_per_group)
        step = self.split_index * layout.steps + variable("step", layout.steps)
        column_strip = step * layout.threads_per_row + self.row_thread
        values = {ROW: layout.rows.lanes(self.row_strip), COLUMN: layout.columns.lanes(column_strip)}
        self.is_fresh = layout.columns.is_fresh(column_strip, values[COLUMN])
        self.row_exists = layout.rows.exists(self.row_strip)
        self.element_exists = self.row_exists & layout.columns.exists(column_strip)

        results: dict[Expr, Expr] = {
            each.result: symbol(each.result.name, each.result, layout.rows.size > 1)
            for each in group.reductions
        }
        self.reductions: list[Reduction] = []
        for each in group.reductions:
            result, body = results[each.result], placed(each.body, values, results)
            assert isinstance(result, Symbol)
            self.reductions.append(Reduction(result, each.combiner, body))
            self._write_combiner(self.reductions[-1], "", layout.rows.size)
        self.levels = levels_of(self.reductions)
        self.last = max(self.levels.values())
        stores = [
            (COLUMN in each.offset.variables, placed_store(each, values, results)) for each in group.stores
        ]
        self.element_stores = [store for is_full, store in stores if is_full]
        self.row_stores = [store for is_full, store in stores if not is_full]
        staging = CpuStagedStore if writer.target.is_cpu else StagedStore
        self.tiles = {
            placed_store(each, values, results): staging(writer, each, layout, f"tile{position}")
            for position, each in enumerate(staged)
        }

        width = layout.width if layout.across_rows or writer.target.is_cpu else 1
        is_brief = layout.splits > 1 and typical(layout.steps) * layout.width < _FEWEST_SUMMARIZED * width
        partial_sums = {} if layout.keeps_row or is_brief else summarized_sums(group)
        self.summarizer = Summarizer(partial_sums, width, values, results)

    def whole(self) -> list[_Loop]:
        """Every pass in one launch."""
        outer = Block(self.writer, self.layout.width)
        kept = self._kept() if self.layout.keeps_row else {}
        for term, name in kept.items():
            outer.add(f"{value_type(term.dtype, outer.width_of(term))} {name}[{highest(self.layout.steps)}];")
        filled: dict[Expr, str] = {}
        return [loop for level in range(self.last + 1) for loop in self._pass(outer, level, kept, filled)]

    def split(self) -> list[tuple[int, list[_Loop]]]:
        """A launch for each pass, which begins by adding up the partial sums of earlier ones."""
        layout = self.layout
        shape = (layout.splits, layout.blocks * layout.rows_per_group, layout.rows.size)
        partials = {
            each.result: self.writer.scratch("partials", shape, each.result.dtype) for each in self.reductions
        }
        entries: list[tuple[int, list[_Loop]]] = []
        outer = Block(self.writer, layout.width)
        for level in range(self.last + 1):
            has_loop = bool(self._roots(level))
            if not has_loop and self.writer.target.has_tensor_cores:
                self.writer.counters(layout.blocks)
                loops = entries[-1][1]
                loops[-1].waits_for_splits = True
                loops += [self._add_partials(outer, partials, level), *self._pass(outer, level, {}, {}, TRUE)]
                break
            outer = Block(self.writer, layout.width)
            loops = [self._add_partials(outer, partials, earlier) for earlier in range(1, level + 1)]
            if self._is_summarized(level):
                self.summarizer.restore(outer)
            loops += self._pass(outer, level, {}, {}, non_negative(-self.split_index), "partial_")
            if level == 0:
                self.summarizer.save(outer, layout.blocks * layout.splits, layout.threads)
            for each in self._reductions(level + 1):
                partial = Symbol(f"partial_{each.result.name}", each.result.dtype, each.result.depends_on)
                offset = self._partial_offset(partials[each.result], self.split_index)
                outer.store(Store(partials[each.result], offset, partial), non_negative(-self.row_thread))
            entries.append((layout.splits if has_loop else 1, [*loops, _Loop(outer.take())]))
        return entries

    def _pass(
        self,
        outer: Block,
        level: int,
        kept: dict[Expr, str],
        filled: dict[Expr, str],
        stores_rows: Expr = TRUE,
        prefix: str = "",
    ) -> list[_Loop]:
        for store in self.row_stores:
            if max(self._level(store.value), 1) == level:
                outer.store(store, self.row_exists & non_negative(-self.row_thread) & stores_rows)
        roots = self._roots(level)
        if not roots:
            return [_Loop(outer.take())]
        for term in walk(roots, enter=lambda term: self._varies(term) and term not in filled):
            if isinstance(term, Expr) and not self._varies(term):
                outer.value(term)
        if level == 0 and self.summarizer.partial_sums:
            return self._summarizing_pass(outer, prefix)

        def body(inner: Block) -> list[Expr]:
            inner.names.update(filled)  # type: ignore[arg-type]
            for root in roots:
                inner.value(root)
            if level == 0 or not self.layout.keeps_row:
                self._read_ahead(inner, roots)
            for term, name in kept.items():
                if term in inner.names and term not in filled:
                    filled[term] = f"{name}[step]"
                    inner.add(f"{name}[step] = {inner.names[term]};")
            for store in self._element_stores(level):
                if store in self.tiles:
                    self.tiles[store].put(inner, store)
                else:
                    inner.store(store, self.element_exists)
            return [self._counted(each) for each in reductions]

        reductions, width = self._reductions(level + 1), self.layout.width
        trusted, starts = self._starting_sums(outer, level) if self._is_summarized(level) else ("", None)
        running = self._running(outer, reductions, width, prefix, starts)
        loop = self._loop(outer, running, self.layout.needed_steps, width, body)
        loop.totals, loop.unless = self._totals(running, width, self.layout.interleave), trusted
        loop.copies = [
            self.tiles[each].copy_out() for each in self._element_stores(level) if each in self.tiles
        ]
        # The cache still holds the end of a streamed row. Sums keep their order, and so their rounding.
        loop.is_reversed = not (self.layout.keeps_row or reductions or self.writer.target.is_cpu)
        return [loop]

    def _summarizing_pass(self, outer: Block, prefix: str) -> list[_Loop]:
        """The first pass, several steps at a time. The last steps come apart, as only they may need masks."""
        layout = self.layout
        size = (
            max(2, _CHUNK // layout.width)
            if self.summarizer.width == 1 and not layout.across_rows
            else _CHUNK_OF_VECTORS
        )
        chunks = self._whole_steps // size
        running = self._running(outer, self._reductions(1), layout.width, prefix)
        self.summarizer.declare(outer)

        def loop(count: int, steps: list[Index]) -> _Loop:
            def body(inner: Block) -> list[Expr]:
                places = [{"step": step} for step in steps]
                self.summarizer.update(inner, steps, self.is_fresh)
                for place in places:
                    self._read_ahead(inner, [substitute(each, place) for each in self._roots(0)])
                    for store in self._element_stores(0):
                        inner.store(placed_store(store, place, {}), substitute(self.element_exists, place))
                return [
                    reduce(
                        each.combiner.combine, (substitute(self._counted(each), place) for place in places)
                    )
                    for each in running.values()
                ]

            return self._loop(outer, running, count, layout.width, body)

        done, left = chunks * size, layout.needed_steps - chunks * size
        loops = (
            [loop(chunks, [variable("step", chunks) * size + each for each in range(size)])]
            if chunks != 0
            else []
        )
        if isinstance(left, Bounded):
            loops.append(loop(left, [variable("step", left) + done]))
        elif left:
            loops.append(loop(1, [as_index(done + each) for each in range(left)]))
        loops[-1].totals = self._totals(running, layout.width, layout.interleave)
        return loops

    @property
    def _whole_steps(self) -> int:
        """Those before a row's ragged end. Where a split row ends depends on the split."""
        layout = self.layout
        extent, per_step = layout.columns.extent, layout.threads_per_row * layout.columns.size
        if layout.splits > 1:
            return layout.steps
        if isinstance(extent, Bounded):
            return extent // per_step
        return layout.steps - (layout.steps * per_step > extent)

    def _read_ahead(self, block: Block, roots: list[Expr]) -> None:
        """Across rows, each step is a stream of its own, and a CPU follows only so many by itself."""
        layout = self.layout
        if not self.writer.target.is_cpu or (layout.across_rows and typical(layout.steps) <= MOST_STREAMS):
            return
        for load in loads(*roots):
            if not layout.across_rows:
                block.read_ahead(load)
            elif (stride := real_first_step(load.offset, "step")) != 0 and not looks_up(load.offset):
                block.read_ahead(load, stride * _STEPS_AHEAD)

    def _starting_sums(self, outer: Block, level: int) -> tuple[str, list[Expr]]:
        """Whether the summaries can be trusted, as a variable, and what the level's sums then start from."""
        values, tests = zip(
            *(self.summarizer.partial_sums[each.result] for each in self._reductions(level + 1)), strict=True
        )
        test, trusted = reduce(Expr.__and__, tests), Symbol(f"trusted{level}", DType.BOOL, frozenset())
        outer.add(f"const int {trusted.name} = {'all' * (outer.width_of(test) > 1)}({outer.value(test)});")
        # One lane takes a partial sum that stands for them all.
        holds = trusted & non_negative(-variable(LANE, self.layout.width // self.summarizer.width))
        return trusted.name, [select(holds, value, 0) for value in values]

    def _is_summarized(self, level: int) -> bool:
        return any(each.result in self.summarizer.partial_sums for each in self._reductions(level + 1))

    def _counted(self, reduction: Reduction) -> Expr:
        if isinstance(self.layout.columns.extent, Bounded) and reduction.combiner in (
            Combiner.MAX,
            Combiner.MIN,
        ):
            return reduction.body  # Any step might need the mask, but a repeated element changes nothing.
        return select(self.is_fresh, reduction.body, reduction.combiner.identity(reduction.body.dtype))

    def _add_partials(self, outer: Block, partials: dict[Symbol, Tensor], level: int) -> _Loop:
        layout, reductions = self.layout, self._reductions(level)
        steps = ceil_div(layout.splits, layout.threads_per_row)
        split = variable("step", steps) * layout.threads_per_row + self.row_thread
        at = [least(split, layout.splits - 1), self.row_strip, variable(LANE, layout.rows.size)]
        exists = non_negative(layout.splits - 1 - split)
        values = [
            select(exists, partials[each.result].at(at), each.combiner.identity(each.result.dtype))
            for each in reductions
        ]
        running = self._running(outer, reductions, layout.rows.size, "")
        loop = self._loop(outer, running, steps, layout.rows.size, lambda _: values)
        return replace(loop, totals=self._totals(running, layout.rows.size))

    def _running(
        self,
        outer: Block,
        reductions: list[Reduction],
        width: int,
        prefix: str,
        starts: list[Expr] | None = None,
    ) -> dict[Symbol, Reduction]:
        """Declare accumulators, `width` wide, for totals named with `prefix`."""
        running = {
            symbol(f"running_{prefix}{each.result.name}", each.result, width > 1): each for each in reductions
        }
        starts = starts or [each.combiner.identity(each.result.dtype) for each in reductions]
        for total, start in zip(running, starts, strict=True):
            outer.add(f"{value_type(total.dtype, width)} {total.name} = {outer.vector(start, width)};")
        return running

    def _loop(
        self,
        outer: Block,
        running: dict[Symbol, Reduction],
        steps: int,
        width: int,
        body: Callable[[Block], list[Expr]],
    ) -> _Loop:
        """Accumulate `body`'s values."""
        inner = outer.nested()
        for (total, each), value in zip(running.items(), body(inner), strict=True):
            if (
                highest(steps) <= _LONGEST_PLAIN_SUM
                or each.combiner is not Combiner.SUM
                or not total.dtype.is_float
            ):
                inner.add(f"{total.name} = {inner.vector(each.combiner.combine(total, value), width)};")
                continue
            recent = symbol(f"recent_{total.name.removeprefix('running_')}", total, width > 1)
            outer.add(f"{value_type(total.dtype, width)} {recent.name} = 0;")
            inner.add(f"{recent.name} = {inner.vector(recent + value, width)};")
            ends_block = f"step % {_SUM_BLOCK} == {_SUM_BLOCK - 1} || step == {self.writer.size(steps - 1)}"
            inner.add(f"if ({ends_block}) {{ {total.name} += {recent.name}; {recent.name} = 0; }}")
        return _Loop(outer.take(), self.writer.size(steps), inner.take())

    def _totals(self, running: dict[Symbol, Reduction], width: int, interleave: int = 1) -> list[_Total]:
        totals = []
        for total, each in running.items():
            name, kind = total.name.removeprefix("running_"), value_type(total.dtype, self.layout.rows.size)
            shuffles = self.writer.target.has_tensor_cores and kind == "float"
            own = self._across_lanes(each, total, width)
            lane_kind = value_type(total.dtype) if interleave > 1 else ""
            totals.append(_Total(name, kind, f"combine_{each.result.name}", own, shuffles, lane_kind))
        return totals

    def _across_lanes(self, reduction: Reduction, running: Symbol, width: int) -> str:
        if self.layout.across_rows or width == 1:
            return running.name
        if self.writer.target.is_cpu and running.dtype is not DType.BOOL:
            return self._folded(reduction, running.name, width)
        sign = "-" if running.dtype is DType.BOOL else ""
        lanes = [sign + component(running.name, lane, width) for lane in range(width)]
        while len(lanes) > 1:
            pairs = zip(lanes[::2], lanes[1::2], strict=True)
            lanes = [f"combine_{reduction.result.name}({left}, {right})" for left, right in pairs]
        return lanes[0]

    def _folded(self, reduction: Reduction, vector: str, width: int) -> str:
        """A CPU combines a vector's halves, and then theirs."""
        for half in (width >> halvings for halvings in range(1, width.bit_length())):
            combine = self._write_combiner(reduction, f"_x{half}", half)
            kind = value_type(reduction.result.dtype)
            fold = self.writer.helper("fold", f"fold_{combine}", function=combine, type=kind, half=half)
            vector = f"{fold}({vector})"
        return vector

    def _write_combiner(self, reduction: Reduction, suffix: str, width: int) -> str:
        a, b = (symbol(name, reduction.result, width > 1) for name in "ab")
        name = f"combine_{reduction.result.name}{suffix}"
        write_function(self.writer, name, [a, b], reduction.combiner.combine(a, b), width)
        return name

    def _kept(self) -> dict[Expr, str]:
        """The values that one pass computes and a later one reads."""
        computed: set[Term] = set()
        kept: dict[Expr, str] = {}
        for level in range(self.last + 1):
            terms = list(walk(self._roots(level), enter=lambda term: term not in computed))
            for term in terms:
                if term in computed and isinstance(term, Expr):
                    kept.setdefault(term, f"kept{len(kept)}")
            computed.update(term for term in terms if self._varies(term) and _holds_data(term))
        return kept

    def _varies(self, term: Term) -> bool:
        """Whether it changes within a pass."""
        along_row = (
            {"step", "row_thread", "split"}
            if self.layout.across_rows
            else {"step", "row_thread", "split", LANE}
        )
        return not term.variables.isdisjoint(along_row)

    def _level(self, value: Expr) -> int:
        return level_of(value, self.levels)

    def _reductions(self, level: int) -> list[Reduction]:
        return [each for each in self.reductions if self.levels[each.result] == level]

    def _element_stores(self, level: int) -> list[Store]:
        return [store for store in self.element_stores if self._level(store.value) == level]

    def _roots(self, level: int) -> list[Expr]:
        values: Iterable[Expr] = (store.value for store in self._element_stores(level))
        return [*(each.body for each in self._reductions(level + 1)), *values]

    def _partial_offset(self, partials: Tensor, split: Index) -> Index:
        return (split * partials.shape[1] + self.row_strip) * partials.shape[2] + variable(
            LANE, partials.shape[2]
        )


def _holds_data(term: Term) -> bool:
    """Masks are cheaper to compute again than to keep."""
    return isinstance(term, Expr) and not isinstance(term, Constant) and term.dtype is not DType.BOOL
