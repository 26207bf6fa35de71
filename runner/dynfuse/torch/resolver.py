"""The spec of a segment for the inputs of each call. It is traced once for each range of their sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from cachetools import LRUCache
from torch import fx

from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.bounded import Bounded, OpenSizeError
from dynfuse.ir.ranges import Ranges
from dynfuse.ops.convolution import Convolution
from dynfuse.ops.transposed_convolution import TransposedConvolution
from dynfuse.pipeline.resolver import RESOLVED_SHAPES
from dynfuse.spec import Definition, Spec, read_document
from dynfuse.spec.data.sources import Held, Promised, Source
from dynfuse.spec.resolve.states import Step
from dynfuse.torch.arrays import Layout
from dynfuse.torch.lowering import UnsupportedError
from dynfuse.torch.sizes import Sizes
from dynfuse.torch.specs import Specialised, input_name, specialise

_CONVOLUTIONS = Convolution, TransposedConvolution
#: Whether products may use it, and convolutions.
TF32 = tuple[bool, bool]


class SegmentResolver:
    def __init__(self, graph: fx.Graph, weights: int, frozen: Mapping[str, Source]) -> None:
        """The first so many inputs are `weights`."""
        self._graph, self._weights, self._sizes = graph, weights, Sizes(graph)
        self._constants = dict(frozen)
        #: What came of tracing for some ranges.
        self._outcomes = LRUCache[object, _RangedSegment | OpenSizeError](RESOLVED_SHAPES)

    def resolve(self, inputs: Sequence[Any], tf32: TF32) -> tuple[Specialised, Spec]:
        """For the widest ranges that settle whatever the converters ask of the sizes."""
        others = list(enumerate(inputs[self._weights :], self._weights))
        layouts = {at: Layout.of(x) for at, x in others if isinstance(x, torch.Tensor)}
        fixed = [
            layouts[at].shape if at in layouts else x for at, x in others if not self._sizes.is_ranged(at)
        ]
        ranges, roles = self._sizes.read(inputs)
        kind = repr((tf32, roles, fixed, [each.order for each in layouts.values()]))
        while True:
            key = kind, *ranges.sizes.values()
            try:
                if key not in self._outcomes:
                    specialised = specialise(
                        self._graph, inputs, self._sizes.within(inputs, ranges, roles), ranges
                    )
                    self._outcomes[key] = _RangedSegment(
                        specialised, ranges, self._constants, self._weights, tf32
                    )
            except OpenSizeError as error:
                self._outcomes[key] = error.with_traceback(None)
            except UnsupportedError:
                if not ranges.are_open:
                    raise
                ranges = ranges.exact()  # The real sizes may suit it, and else the error names them.
                continue
            if isinstance(outcome := self._outcomes[key], _RangedSegment):
                return outcome.at({at: x for at, x in layouts.items() if self._sizes.is_ranged(at)}, ranges)
            ranges, _ = ranges.narrowed(outcome)


class _RangedSegment:
    """A trace as a spec, whose params have the ranges that it was traced for."""

    def __init__(
        self, specialised: Specialised, ranges: Ranges, constants: dict[str, Source], weights: int, tf32: TF32
    ) -> None:
        """It adds its own to the `constants`, which all ranges share."""
        self._specialised, self._weights, self._tf32_convolutions = specialised, weights, tf32[1]
        for name, array in specialised.traced.weights.items():
            constants.setdefault(name, Held(array))
        document = specialised.traced.spec()
        self._bound = {name: source for name, source in constants.items() if name in document["tensors"]}
        document["tensors"] |= {name: {"constant": True} for name in self._bound}
        document["options"] = {"tf32": tf32[0]}
        sizes: list[Any] = [size for size in ranges.sizes.values() if isinstance(size, Bounded)]
        self._ends = {x.name: sorted({max(x.low - 1, 1), x.high}) for size in sizes for x in size.parameters}
        if self._ends:
            document |= {"params": dict.fromkeys(self._ends), "buckets": self._ends}
        self._definition = Definition(read_document(document))
        self._edited = LRUCache[RangedGraph, RangedGraph](RESOLVED_SHAPES)

    def at(self, layouts: Mapping[int, Layout], ranges: Ranges) -> tuple[Specialised, Spec]:
        """`layouts` are those of the inputs that have run-time sizes."""
        promised = {input_name(at): Promised(each.stored_shape, each.dtype) for at, each in layouts.items()}
        step = Step(params={name: ranges.values[name] for name in self._ends})
        spec = self._definition.resolve({**self._bound, **promised}, step=step)
        if spec.ranged not in self._edited:
            self._edited[spec.ranged] = self._with_settings(spec.ranged)
        return self._specialised.resized(layouts, ranges), replace(spec, ranged=self._edited[spec.ranged])

    def _with_settings(self, ranged: RangedGraph) -> RangedGraph:
        """Those that a spec has no words for."""
        graph = ranged.graph
        live = frozenset(map(input_name, range(self._weights))).intersection(graph.inputs)
        convolutions = (each.name for each in graph.operations if isinstance(each.operator, _CONVOLUTIONS))
        tf32 = dict.fromkeys(convolutions, self._tf32_convolutions)
        overwritten = {input_name(at): name for name, at in self._specialised.overwrites.items()}
        states = {state: overwritten[state] for state in graph.inputs if state in overwritten}
        return RangedGraph(replace(graph, live_weights=live, tf32=tf32, states=states))
