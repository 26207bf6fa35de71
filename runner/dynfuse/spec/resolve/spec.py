"""A spec as it is once resolved: the graph of a step, and all that is needed to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from dynfuse.errors import Location, SpecError
from dynfuse.graph.model import Graph
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.ir.ranges import Ranges
from dynfuse.spec.data.files import TokenizerFile
from dynfuse.spec.data.formats import Wanted
from dynfuse.spec.data.sources import Source, inline, stored
from dynfuse.spec.language.constant_expressions import Params
from dynfuse.spec.language.params import placed
from dynfuse.spec.language.sections import Expect, Goal, Lock, Options, ShowText, Steps
from dynfuse.spec.resolve.batches import Batch, Batches
from dynfuse.spec.resolve.inputs import Declared, Input
from dynfuse.spec.resolve.states import Carried, State, Step
from dynfuse.spec.resolve.training import Training
from dynfuse.spec.resolve.weights import WeightsFile

if TYPE_CHECKING:
    from dynfuse.spec.resolve.definition import Definition

#: The steps of so many kinds of batch are kept.
_KEPT_BATCHES = 256


@dataclass(frozen=True, eq=False)
class Spec:
    """A spec with every param, shape and dtype settled, and no data loaded."""

    name: str
    description: str | None
    tags: tuple[str, ...]
    seed: int
    #: All of them, inferred ones too.
    params: Params
    #: Those that the caller set or that arrays decided; the rest follow from these.
    given_params: Params
    options: Options
    expect: Expect
    #: What is compiled: `graph`, with its run-time sizes left open.
    ranged: RangedGraph
    ranges: Ranges
    #: The graph's inputs, states and constants, and the quantised entries that are made of constants.
    inputs: Mapping[str, Input]
    #: The spec's own file, if it has one, and then those of its includes.
    weights: Sequence[WeightsFile]
    definition: "Definition"
    steps: Steps
    states: Mapping[str, State]
    #: Those of the graph's outputs that are returned.
    outputs: tuple[str, ...]
    #: The outputs that are stacked over the steps, each with the steps from one of its rows to the next.
    recorded: Mapping[str, int]
    #: Those that are returned with a row for each example.
    collected: tuple[str, ...]
    metrics: Mapping[str, Goal]
    #: The results that have a `show`.
    shown: Mapping[str, Declared]
    training: Training | None = None
    batches: Batches | None = None
    #: What this step sees of them.
    batch: Batch | None = None
    #: The spec of the later steps, if the first leaves a state in another shape.
    following: "Spec | None" = None
    #: What a model calls the outputs that are also its inputs, and so have other names in the graph.
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    #: The values that a model was imported for. The caller binds these inputs, but the graph lacks them.
    static_inputs: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Graph:
        """Of the first step at the real sizes, with each state's next value among its outputs."""
        return self.ranged.at(self.ranges)

    def with_graph(self, graph: Graph) -> "Spec":
        return replace(self, ranged=RangedGraph(graph))

    def carried(self, state: str, holder: str | None = None) -> Carried:
        """A state as this step finds it, or as it leaves it in the `holder` of its next value."""
        ranged = self.ranged.graph.tensors[holder or state]
        return Carried.of(state, ranged.with_sizes(self.ranges.real), ranged)

    def step_with(self, carried: Mapping[str, Carried]) -> Step:
        """A later step, which keeps this one's params."""
        return Step(
            carried, self.given_params, tuple(filter(self.given_params.__contains__, self.ranges.sizes))
        )

    @cached_property
    def changed_states(self) -> dict[str, Carried]:
        """Those that this step leaves in another shape."""
        left = {name: self.carried(name, state.next) for name, state in self.states.items()}
        return {
            name: each for name, each in left.items() if each.tensor.shape != self.inputs[name].tensor.shape
        }

    def check_later_steps(self) -> None:
        for name, carried in self.later.changed_states.items():
            tensors = self.inputs[name].tensor, self.later.inputs[name].tensor, carried.tensor
            raise SpecError(
                f"tensor '{name}': a state's shape may change in the first step only, but this one keeps"
                f" changing: {', then '.join(str(list(each.shape)) for each in tensors)}",
                self.states[name].location,
            )
        for name in self.recorded:
            before, after = self.graph.tensors[name].shape, self.later.graph.tensors[name].shape
            if before != after:
                raise SpecError(
                    f"tensor '{name}': a recorded tensor has one shape, but this one is {list(before)} in the"
                    f" first step and {list(after)} in the others",
                    self.place_of(name, "record"),
                )

    def for_batch(self, batch: Batch) -> "Spec":
        """The step that sees another batch than this one, the first."""
        assert self.batches
        if batch == self.batch:
            return self
        with self.definition.resolving:
            if batch not in self._by_batch:
                other, first = self.batches.resolve(self.batches, batch), self._as_resolved
                self.batches.check_fits(first, other)
                # Whatever has been set on this one holds for all its steps.
                same = {
                    x: self.inputs[x] for x, entry in other.inputs.items() if first.inputs.get(x) == entry
                }
                inputs = {**other.inputs, **same}
                self._by_batch[batch] = replace(other, options=self.options, steps=self.steps, inputs=inputs)
            return self._by_batch[batch]

    @cached_property
    def _by_batch(self) -> LRUCache[Batch, "Spec"]:
        return LRUCache(_KEPT_BATCHES)

    @cached_property
    def _as_resolved(self) -> "Spec":
        assert self.batches and self.batch
        return self.batches.resolve(self.batches, self.batch)

    @property
    def later(self) -> "Spec":
        """For each step after the first: this spec itself, unless a state changes its shape."""
        return self.following or self

    @property
    def distinct_steps(self) -> tuple["Spec", ...]:
        """Of a run: this spec, and any others that later steps, last batches and validations take."""
        if (batches := self.batches) and self.batch == batches.training.batches[0]:
            others = batches.training.batches[1:] if self.steps.count >= batches.steps_per_epoch else []
            others += batches.validation.batches if batches.validation else []
            return self, *map(self.for_batch, others)
        return (self, self.following) if self.following and self.steps.count > 1 else (self,)

    @property
    def lock(self) -> Lock:
        return self.definition.lock

    @property
    def has_steps(self) -> bool:
        """Whether a run is more than one launch of the graph."""
        return bool(self.states or self.recorded or self.batches or self.steps.until or self.steps.count > 1)

    @property
    def results(self) -> tuple[str, ...]:
        """What a run returns: the outputs, and the core states."""
        return (*self.outputs, *(name for name, state in self.states.items() if state.is_core))

    @property
    def data_sets(self) -> Sequence[str]:
        """The inputs of which a step sees a batch."""
        return self.batches.fields.of if self.batches else ()

    @property
    def trained(self) -> list[str]:
        """The states that the optimiser updates."""
        return [name for name, entry in self.inputs.items() if entry.is_trained]

    def place_of(self, name: str, key: str = "") -> Location:
        return self.definition.document.root.nearest("tensors", name, key).location

    def tokenizer_of(self, name: str) -> TokenizerFile | None:
        """The file that decodes a shown result as text. None for an image."""
        show, folder = self.shown[name].fields.show, self.shown[name].node.origin.folder
        return self.definition.files.open_tokenizer(show.text, folder) if isinstance(show, ShowText) else None

    def aliased(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {self.output_aliases.get(name, name): array for name, array in outputs.items()}

    def load(self, name: str) -> Array:
        """An input's, a state's or a constant's data. Of a data set, it is the first batch."""
        entry, source = self.inputs[name], self.source(name)
        return entry.first_batch(source) if entry.whole else source.load(entry.tensor)

    def source(self, name: str) -> Source:
        return self.inputs[name].require_source()

    def expected(self, name: str) -> Array:
        """What `expect.tensors` wants: a file's array as stored, or the values in the tensor's dtype."""
        wanted = self.expect.tensors[name]
        node = self.definition.document.root.nearest("expect", "tensors", name)
        tensor = self.graph.tensors[name]
        with placed(node):
            if wanted.file is not None:
                entry = stored(self.definition.files.open(wanted.file, node.origin.folder), wanted.key, name)
                return entry.file.read(entry.key, Wanted(tensor.dtype, alpha=tensor.shape[-1:] == (4,)))
            source = inline(wanted.values, node.location)
            return source.load(Tensor(name, source.shape, tensor.dtype))
