"""A plan: everything that a device needs to run a graph, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

from dynfuse.fusion.reasons import Reason
from dynfuse.graph.model import Stage
from dynfuse.ir.expr import Tensor
from dynfuse.ir.ranges import Ranges
from dynfuse.kernels.code import Configuration, Launch, Schedule, SizeArgument, Spans
from dynfuse.plan.readable import readable_source
from dynfuse.target import Target


class Lifetime(StrEnum):
    """Who owns a buffer, and for how long. The first three are core memory and the rest auxiliary."""

    INPUT = auto()
    #: One that only the prepare stage reads passes through a pooled slot, and is not kept.
    CONSTANT = auto()
    OUTPUT = auto()
    #: Written and read within one run, in a pooled slot.
    TEMPORARY = auto()
    #: Written and read within the prepare stage, in a pooled slot that is freed afterwards.
    PREPARE_ONLY = auto()
    #: Written by the prepare stage, and read by every run or returned as an output.
    PERSISTENT = auto()
    #: Counters and fault flags: one for each binding, zeroed before its first run.
    STATE = auto()

    @property
    def is_core(self) -> bool:
        return self in (Lifetime.INPUT, Lifetime.CONSTANT, Lifetime.OUTPUT)


_OF_THE_PREPARE_STAGE = frozenset([Lifetime.CONSTANT, Lifetime.PREPARE_ONLY, Lifetime.PERSISTENT])


@dataclass(frozen=True)
class Buffer:
    tensor: Tensor
    lifetime: Lifetime
    #: Positions in `Plan.kernels` of the first and the last kernel to use it; None if none does.
    span: tuple[int, int] | None
    #: For pooled buffers, the position in `Plan.slots[stage]`.
    slot: int | None = None
    #: Results of the prepare stage with equal keys hold equal bytes, in every plan over the same constants.
    content_key: str | None = None


class Origin(StrEnum):
    """Where a configuration came from."""

    DEFAULT = auto()
    TUNED = auto()
    CACHE = auto()
    FILE = auto()
    LOCK = auto()


@dataclass(frozen=True)
class Choice:
    configuration: Configuration
    origin: Origin


class Arithmetic(StrEnum):
    """The units that do a kernel's FLOPs."""

    VECTOR = auto()
    #: Dot products of 8-bit integers, in the lanes of vectors.
    VECTOR_BYTE = auto()
    #: Tensor cores, on 8-bit codes, on f16 or bf16, and on tf32.
    TENSOR_BYTE = auto()
    TENSOR_HALF = auto()
    TENSOR_TF32 = auto()


@dataclass(frozen=True)
class Variant:
    """Another tiling of a kernel, for some of its run-time sizes. Its other fields replace the kernel's."""

    spans: Spans
    choice: Choice
    schedule: Schedule
    source: str
    launches: tuple[Launch, ...]
    arguments: tuple[str, ...]
    scratch: tuple[str, ...]
    sizes: tuple[SizeArgument, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    stage: Stage
    #: The names of the graph's operations that it computes, wholly or in part.
    operators: tuple[str, ...]
    schedule: Schedule
    #: For the buffers that it reads from other kernels, why the two are not one.
    boundaries: Mapping[str, Reason]
    #: One OpenCL program with no user's names in it, so that identical layers build once.
    source: str
    #: For `readable_source`: the buffer that each tensor in `source` is, and each operator with its kind.
    tensors: Mapping[str, str]
    labels: tuple[str, ...]
    #: Run in order; every entry point takes `arguments`.
    launches: tuple[Launch, ...]
    #: Buffer names. No argument is empty.
    arguments: tuple[str, ...]
    #: The arguments that it writes: its results, and the scratch memory, counters and flags of its own.
    results: tuple[str, ...]
    scratch: tuple[str, ...]
    #: A STATE buffer of one i32 per entry of `faults`; the kernel sets those that happen to 1.
    fault_buffer: str | None
    faults: tuple[str, ...]
    bytes_moved: int
    flops: int
    #: Its problem's name and the hash of its code, whatever its tiling. Identical layers have the same.
    key: str
    choice: Choice
    #: The configurations worth timing, the default first.
    candidates: tuple[Configuration, ...]
    arithmetic: Arithmetic = Arithmetic.VECTOR
    #: Data decides how many keys its attention visits, and `bytes_moved` and `flops` count them all.
    work_varies: bool = False
    #: It packs or folds live weights, which later kernels may start to read before their other arguments.
    makes_weights: bool = False
    sizes: tuple[SizeArgument, ...] = ()
    variants: tuple[Variant, ...] = ()

    def with_sizes(self, change: Callable[[Any], Any]) -> "Kernel":
        return self._with(
            **_launch_with_sizes(self, change),
            bytes_moved=change(self.bytes_moved),
            flops=change(self.flops),
            variants=tuple([replace(each, **_launch_with_sizes(each, change)) for each in self.variants]),
        )

    def at(self, real: Callable[[Any], Any]) -> "Kernel":
        """At the real sizes, with the tiling that serves them."""
        flops = real(self.flops)
        serving = (x for x in self.variants for least, most in x.spans if least <= flops <= most)
        return (self._as(next(serving, None)) if self.variants else self).with_sizes(real)

    @property
    def forms(self) -> list["Kernel"]:
        """All that may run in its place."""
        return [self, *map(self._as, self.variants)]

    def _as(self, variant: Variant | None) -> "Kernel":
        own = {name: value for name, value in vars(variant).items() if name != "spans"} if variant else {}
        return self._with(**own, variants=())

    def _with(self, **changed: Any) -> "Kernel":
        kernel = object.__new__(Kernel)  # Each new size pays for this, and `replace` is five times slower.
        vars(kernel).update(vars(self), **changed)
        return kernel

    @property
    def readable_source(self) -> str:
        """The same program for people, with the spec's names."""
        return readable_source(self.source, self.tensors, self.labels)


def _launch_with_sizes(code: Kernel | Variant, change: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        "launches": tuple([Launch(x.entry, change(x.groups), x.group_size) for x in code.launches]),
        "sizes": tuple([SizeArgument(change(x.value), x.dtype) for x in code.sizes]),
    }


@dataclass(frozen=True)
class Plan:
    target: Target
    #: The prepare stage's, then the run stage's.
    kernels: tuple[Kernel, ...]
    #: By name: the graph's inputs, constants and outputs, empty ones too, and every kernel's arguments.
    buffers: Mapping[str, Buffer]
    #: Each is an OUTPUT buffer, or a PERSISTENT one if the prepare stage computes it.
    outputs: tuple[str, ...]
    #: For the user: a stale configuration that was replaced by the default, and the like.
    warnings: tuple[str, ...] = ()
    #: For each output that overwrites a state, that state. The two share a buffer; no kernel takes both.
    in_place: Mapping[str, str] = field(default_factory=dict)
    #: As in the graph.
    states: Mapping[str, str] = field(default_factory=dict)
    guard: str | None = None

    @cached_property
    def slots(self) -> dict[Stage, tuple[int, ...]]:
        """The size in bytes of each pooled allocation."""
        sizes: dict[Stage, dict[int, int]] = {stage: {} for stage in Stage}
        for buffer in self.buffers.values():
            if buffer.slot is not None:
                own = sizes[Stage.RUN if buffer.lifetime is Lifetime.TEMPORARY else Stage.PREPARE]
                own[buffer.slot] = max(own.get(buffer.slot, 0), buffer.tensor.nbytes)
        return {stage: tuple(size for _, size in sorted(own.items())) for stage, own in sizes.items()}

    def with_sizes(self, change: Callable[[Any], Any]) -> "Plan":
        """With `change` applied to each number that may be a run-time size."""
        return self._with_sizes(change, Kernel.with_sizes)

    def _with_sizes(self, change: Callable[[Any], Any], sized: Callable[[Kernel, Any], Kernel]) -> "Plan":
        kernels = tuple(sized(each, change) if each.stage is Stage.RUN else each for each in self.kernels)
        buffers = {
            name: Buffer(
                each.tensor.with_sizes(change), each.lifetime, each.span, each.slot, each.content_key
            )
            for name, each in self.buffers.items()
            if each.lifetime not in _OF_THE_PREPARE_STAGE
        }
        return replace(self, kernels=kernels, buffers={**self.buffers, **buffers})

    def at(self, ranges: Ranges) -> "Plan":
        """At the real sizes. Its kernels serve all the others of its ranges too."""
        if not ranges.sizes:
            return self
        ranged = self.for_all_sizes
        real = ranged._with_sizes(ranges.real, Kernel.at) if ranges.are_open else ranged
        parts = {
            each.name: getattr(self if each.name == "warnings" else real, each.name) for each in fields(Plan)
        }
        return SizedPlan(**parts, ranged=ranged, ranges=ranges)

    @property
    def for_all_sizes(self) -> "Plan":
        return self.ranged if isinstance(self, SizedPlan) else self

    def stage_kernels(self, stage: Stage) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.stage is stage]

    @property
    def core_bytes(self) -> int:
        """Inputs, outputs, and the constants that runs read. A state that is overwritten counts once."""
        of_runs = self._run_arguments()
        return sum(
            buffer.tensor.nbytes
            for name, buffer in self.buffers.items()
            if buffer.lifetime.is_core and name not in self.in_place
            if buffer.lifetime is not Lifetime.CONSTANT or name in of_runs
        )

    @property
    def auxiliary_bytes(self) -> int:
        """What stays allocated between runs, beside core memory."""
        of_runs = self._run_arguments()
        unpooled = sum(
            buffer.tensor.nbytes
            for name, buffer in self.buffers.items()
            if buffer.lifetime is Lifetime.PERSISTENT
            or (buffer.lifetime is Lifetime.STATE and name in of_runs)
        )
        return unpooled + sum(self.slots[Stage.RUN])

    def _run_arguments(self) -> set[str]:
        return {name for kernel in self.stage_kernels(Stage.RUN) for name in kernel.arguments}


@dataclass(frozen=True, kw_only=True)
class SizedPlan(Plan):
    """One that has run-time sizes, with their real values filled in."""

    ranged: Plan
    ranges: Ranges
