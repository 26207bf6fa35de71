"""Plans on disk, so that a warm start neither fuses nor writes kernels."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from dynfuse.graph.model import Graph
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.ranges import Ranges
from dynfuse.pipeline.collector import collector_paused
from dynfuse.pipeline.fingerprint import fingerprint
from dynfuse.pipeline.stored_sizes import SizeTable, StoredSize, restored_sizes
from dynfuse.plan.model import Choice, Kernel, Origin, Plan
from dynfuse.runtime import DiskCache
from dynfuse.runtime.compilation import source_digest
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Lock
from dynfuse.target import Target
from dynfuse.tuning import format1, pinned_choices

if TYPE_CHECKING:
    from dynfuse.plan import Planner

_MOST_BYTES = 256 << 20
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _StoredPlan:
    """Identical layers have one source, so the kernels hold only its position in `sources`.

    Likewise, a number -1, -2 and so on stands for the first, the second and so on of the run-time `sizes`.
    """

    plan: Plan
    sources: tuple[str, ...]
    sizes: tuple[StoredSize, ...]

    @classmethod
    def of(cls, plan: Plan) -> "_StoredPlan":
        positions: dict[str, int] = {}
        plan = _with_sources(plan, lambda source: str(positions.setdefault(source, len(positions))))
        table = SizeTable()
        return cls(plan.with_sizes(table.add), tuple(positions), tuple(table.rows))

    def restored(self) -> Plan:
        plan, sizes = _with_sources(self.plan, lambda at: self.sources[int(at)]), restored_sizes(self.sizes)
        return plan.with_sizes(lambda number: sizes[-1 - number] if number < 0 else number) if sizes else plan


def _with_sources(plan: Plan, change: Callable[[str], str]) -> Plan:
    def changed(kernel: Kernel) -> Kernel:
        variants = tuple(replace(each, source=change(each.source)) for each in kernel.variants)
        return replace(kernel, source=change(kernel.source), variants=variants)

    return replace(plan, kernels=tuple(map(changed, plan.kernels)))


_PLANS = TypeAdapter(_StoredPlan)
_CHOICES = TypeAdapter(dict[str, Choice], config=ConfigDict(defer_build=True))


class CachedPlanner:
    """Answers as a `Planner` does, but at the real sizes, and makes one only for what the cache lacks."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        fuse: bool = True,
        tf32: bool = False,
        ranges: Ranges | None = None,
        on_miss: Callable[[Graph], None] | None = None,
    ) -> None:
        """`on_miss` is called just before the graph is fused."""
        self.graph, self.ranges = graph, ranges or Ranges()
        self._on_miss = on_miss
        self._arguments = graph, target, bool(fuse), tf32
        self._plans: dict[str, Plan] = {}

    @classmethod
    def of(
        cls, spec: Spec, target: Target, fuse: bool | None, on_miss: Callable[[Graph], None] | None = None
    ) -> "CachedPlanner":
        """For the widest ranges that hold the real sizes and that one plan can serve.

        `fuse` overrides the spec's option.
        """
        settings = target, spec.options.fuse if fuse is None else fuse, spec.options.tf32
        planner = None

        def planned(graph: Graph, ranges: Ranges) -> Graph:
            """Only the graph is remembered, since a planner is large."""
            nonlocal planner
            planner = cls(graph, *settings, ranges, on_miss)
            if ranges.are_open:
                planner._ranged_plan({})
            return graph

        graph, ranges = spec.ranged.widest(spec.ranges, settings, planned)
        return planner if planner and planner.graph is graph else cls(graph, *settings, ranges, on_miss)

    def plan(self, choices: Mapping[str, Choice]) -> Plan:
        return self._ranged_plan(choices).at(self.ranges)

    def _ranged_plan(self, choices: Mapping[str, Choice]) -> Plan:
        # A search tries hundreds, and its winners come back with another origin.
        if any(choice.origin is Origin.TUNED for choice in choices.values()):
            return self._planner.plan(choices)
        if (key := fingerprint("plan", sorted(choices.items()))) not in self._plans:
            stored = self._recalled(key, _PLANS, lambda: _StoredPlan.of(self._planner.plan(choices)))
            self._plans[key] = stored.restored()
        return self._plans[key]

    def pinned(self, tuning: Mapping[str, Choice], lock: Lock) -> dict[str, Choice]:
        """As `pinned_choices` gives them. A tuning comes before the lock."""
        sources = tuning, {key: Choice(each, Origin.LOCK) for key, each in lock.kernels.items()}
        if not any(sources):
            return {}
        key = fingerprint("pinned", sources)
        return self._recalled(
            key, _CHOICES, lambda: pinned_choices(self._planner, *map(self._by_problem, sources))
        )

    def _by_problem(self, stored: Mapping[str, Choice]) -> Mapping[str, Choice]:
        """Format 1 knew only plain sizes, so its keys are those of the graph at the ends of its ranges."""
        from dynfuse.plan import Planner

        if not (self.ranges.are_open and any(map(format1.is_key, stored))):
            return stored
        ends = {
            each.name: each.high
            for size in self.ranges.sizes.values()
            for each in getattr(size, "parameters", ())
        }
        graph = RangedGraph(self.graph).at(Ranges(values=ends))
        return {**stored, **pinned_choices(Planner(graph, *self._arguments[1:]), stored)}

    @cached_property
    def _disk(self) -> DiskCache:
        identity = source_digest.COMPILER.digest, fingerprint(*self._arguments)
        return DiskCache("plans", *identity, most_bytes=_MOST_BYTES)

    @cached_property
    def _planner(self) -> "Planner":
        if self._on_miss:
            self._on_miss(self.graph)
        from dynfuse.plan import Planner

        return Planner(*self._arguments)

    @collector_paused()
    def _recalled(self, key: str, adapter: TypeAdapter[_Value], make: Callable[[], _Value]) -> _Value:
        if entry := self._disk.read(key):
            with suppress(zlib.error, ValidationError):
                return adapter.validate_json(zlib.decompress(entry))
        value = make()
        # Templates and modules load late, so after an edit this process is a mixture of two compilers.
        if not source_digest.COMPILER.has_changed():
            with suppress(PydanticSerializationError):  # UTF-8 has no form for a name with half a character.
                self._disk.write(key, zlib.compress(adapter.dump_json(value), level=1))
        return value
