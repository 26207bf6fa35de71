"""The spec of a segment for the inputs of each call. It is traced once for each range of their sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from cachetools import LRUCache
from torch import fx

from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.bounded import Bounded
from dynfuse.ir.outcomes import Outcomes
from dynfuse.ir.ranges import Ranges
from dynfuse.ops.convolution import Convolution
from dynfuse.ops.transposed_convolution import TransposedConvolution
from dynfuse.pipeline.resolver import RESOLVED_SHAPES
from dynfuse.spec import Definition, Spec, read_document
from dynfuse.spec.data.sources import Held, Promised, Source
from dynfuse.spec.resolve.states import Step
from dynfuse.torch.arrays import Layout
from dynfuse.torch.lowering import UnsupportedError
from dynfuse.torch.segments.specs import Specialised, input_name, specialise
from dynfuse.torch.sizes import Sizes

_CONVOLUTIONS = Convolution, TransposedConvolution
#: Whether products may use it, and convolutions.
TF32 = tuple[bool, bool]
#: A key of a node's `meta`, for an input of a backward graph that kernels may pack.
IS_SAVED_WEIGHT = "dynfuse_is_saved_weight"


class SegmentResolver:
    def __init__(self, graph: fx.Graph, weights: int, frozen: Mapping[str, Source]) -> None:
        """The first so many inputs are `weights`."""
        self._graph, self._weights, self._sizes = graph, weights, Sizes(graph)
        self._live = frozenset(
            input_name(position)
            for position, node in enumerate(graph.find_nodes(op="placeholder"))
            if position < weights or node.meta.get(IS_SAVED_WEIGHT)
        )
        self._constants = dict(frozen)
        self._traces = Outcomes[_RangedSegment](RESOLVED_SHAPES, refusals=(UnsupportedError,))

    def resolve(self, inputs: Sequence[Any], tf32: TF32) -> tuple[Specialised, Spec]:
        """For the widest ranges that settle whatever the converters ask of the sizes."""
        others = list(enumerate(inputs[self._weights :], self._weights))
        layouts = {at: Layout.of(x) for at, x in others if isinstance(x, torch.Tensor)}
        fixed = [
            layouts[at].shape if at in layouts else x for at, x in others if not self._sizes.is_ranged(at)
        ]
        ranges, roles = self._sizes.read(inputs)
        kind = repr((tf32, roles, fixed, [each.order for each in layouts.values()]))

        def traced(ranges: Ranges, earlier: _RangedSegment | None) -> _RangedSegment:
            if earlier:
                return earlier
            specialised = specialise(self._graph, inputs, self._sizes.within(inputs, ranges, roles), ranges)
            return _RangedSegment(specialised, ranges, self._constants, self._live, tf32)

        segment, ranges = self._traces.widest(ranges, kind, traced)
        return segment.at({at: x for at, x in layouts.items() if self._sizes.is_ranged(at)}, ranges)


class _RangedSegment:
    """A trace as a spec, whose params have the ranges that it was traced for."""

    def __init__(
        self,
        specialised: Specialised,
        ranges: Ranges,
        constants: dict[str, Source],
        live: frozenset[str],
        tf32: TF32,
    ) -> None:
        """It adds its own to the `constants`, which all ranges share. `live` names the weights."""
        self._specialised, self._live, self._tf32_convolutions = specialised, live, tf32[1]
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
        live = self._live.intersection(graph.inputs)
        convolutions = (each.name for each in graph.operations if isinstance(each.operator, _CONVOLUTIONS))
        tf32 = dict.fromkeys(convolutions, self._tf32_convolutions)
        overwritten = {input_name(at): name for name, at in self._specialised.overwrites.items()}
        states = {state: overwritten[state] for state in graph.inputs if state in overwritten}
        return RangedGraph(replace(graph, live_weights=live, tf32=tf32, states=states))
