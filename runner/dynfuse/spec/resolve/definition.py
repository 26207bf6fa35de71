"""From a document to a spec with a graph. One definition gives a spec for each set of input shapes."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.outcomes import Outcomes
from dynfuse.ir.ranges import Ranges
from dynfuse.spec import size_limits
from dynfuse.spec.data.files import Files
from dynfuse.spec.data.sources import Promised, Source, named_source
from dynfuse.spec.language.constant_expressions import Params, check_size
from dynfuse.spec.language.document import TRAINING, Document
from dynfuse.spec.language.params import named_entries, placed, resolve_params, standing_alone, substitute
from dynfuse.spec.language.sections import LANGUAGE_MODEL, Settings, Steps
from dynfuse.spec.language.statements import Blocks, read_statement
from dynfuse.spec.language.validation import unknown, validate
from dynfuse.spec.resolve.batches import Batch, Batches, read_batches, read_batching, size_param
from dynfuse.spec.resolve.dimensions import dimensions_of, infer_dimensions, is_equal, refuse_missing_params
from dynfuse.spec.resolve.expand.calls import Expander
from dynfuse.spec.resolve.expand.draft_graph import DraftGraph
from dynfuse.spec.resolve.expand.finished_graph import FinishedGraph
from dynfuse.spec.resolve.expand.formulas import written_names
from dynfuse.spec.resolve.expand.scheduler import Job, Need
from dynfuse.spec.resolve.expand.training_step import TrainingStep
from dynfuse.spec.resolve.includes import ModelLoader, join
from dynfuse.spec.resolve.inputs import Inputs
from dynfuse.spec.resolve.run_time_sizes import choose_ranges
from dynfuse.spec.resolve.spec import Spec
from dynfuse.spec.resolve.states import Step
from dynfuse.spec.resolve.training import Training, read_training
from dynfuse.spec.resolve.weights import read_weights
from dynfuse.spec.yaml.nodes import Origin, YamlNode, from_python

_KEPT_GRAPHS = 64


class Definition:
    """A spec with its includes and the caller's params."""

    def __init__(
        self,
        document: Document,
        params: Params | None = None,
        keep: Sequence[str] = (),
        load_model: ModelLoader | None = None,
    ) -> None:
        self.document = document
        self._given = _read_given(params or {})
        self._keep = keep
        #: The params, tensors, blocks, operators and weights, with those of the includes.
        self.parts = parts = join(document, self._given, load_model)
        root = document.root
        if not (parts.operators or root.child("include")):
            if root.child(LANGUAGE_MODEL):
                raise SpecError("this spec names a language model; open it with LanguageModel", root.location)
            raise SpecError(
                "a spec needs 'operators', a list of one or more", root.nearest("operators").location
            )
        for name in self._given:
            if name not in parts.params:
                raise SpecError(unknown("param", name, parts.params), root.nearest("params").location)
        for section in ("sweep", "buckets", "invariant"):
            for name in root.mapping(section):
                if name not in parts.params:
                    cause = f"{section}: {unknown('param', name, parts.params)}"
                    raise SpecError(cause, root.nearest(section).key_location(name))
        self.lock = document.lock()
        self.files = Files(self.lock)
        self._known_params = resolve_params(parts.params, self._given, {})
        self._blocks = Blocks(parts.blocks)
        if excess := parts.operators[size_limits.OPERATIONS :]:
            with placed(excess[0]):
                size_limits.check_expansion(len(parts.operators))
        self._statements = [read_statement(self._entry(node)) for node in parts.operators]
        self._graphs = Outcomes[FinishedGraph](_KEPT_GRAPHS, refusals=(SpecError,))
        #: Held while it resolves, which a run also does for each new kind of batch.
        self.resolving = threading.RLock()

    def _entry(self, node: YamlNode) -> YamlNode:
        if not standing_alone(node.value):
            return node
        entry = from_python(substitute(node, self._known_params), node.origin)
        entry.line, entry.column = node.line, node.column
        return entry

    @property
    def data_sets(self) -> Sequence[str]:
        node = self.document.batches
        return read_batching(node, self._known_params).of if node else ()

    def file_source(self, tensor: str, file: str) -> Source:
        """A file, a glob or a folder to bind a tensor to, relative to the working directory."""
        return named_source(file, tensor, self.files)

    def resolve(
        self,
        bound: Mapping[str, Source] | None = None,
        assumed_dtype: DType | None = DType.F32,
        *,
        early: bool = False,
        step: Step | None = None,
    ) -> Spec:
        """`bound` overrides tensors' data. Raises `UnboundError` if the graph needs another array.

        `early` says that the caller may yet bind more arrays. `step` is for a loop that has already begun.
        """
        with self.resolving:
            if node := self.document.batches:
                return self._resolve_batches(node, bound or {}, assumed_dtype, early)
            return self._resolve_steps(bound or {}, assumed_dtype, early, step or Step())

    def _resolve_batches(
        self, node: YamlNode, bound: Mapping[str, Source], assumed_dtype: DType | None, early: bool
    ) -> Spec:
        fields = read_batching(node, self._known_params)
        given, params, _ = self._params(bound, Step())
        inputs = Inputs(
            self.files,
            [],
            params,
            params,
            Ranges(),
            self._settings(params).seed,
            bound,
            {},
            assumed_dtype,
            early,
        )
        for name in {x for each in self._statements for x in written_names(each, params)} & {*fields.of}:
            raise SpecError(f"batches: '{name}' is computed by an operator", node.nearest("of").location)
        resolve = partial(self._resolve_batch, bound, assumed_dtype, early, given)
        batches = read_batches(fields, node, self.parts.tensors, inputs, resolve)
        spec = resolve(batches, batches.training.batches[0])
        if batches.validation and not spec.metrics:
            cause = (
                "a validation gives only metrics, and there is none; say 'metric: min' or 'max' on an output"
            )
            raise batches.refusal(cause, "validation")
        spec.distinct_steps  # noqa: B018  The other batches may be refused too.
        return spec

    def _resolve_batch(
        self,
        bound: Mapping[str, Source],
        assumed_dtype: DType | None,
        early: bool,
        given: Params,
        batches: Batches,
        batch: Batch,
    ) -> Spec:
        step = batches.step_for(batch, given)
        if batch.validates and self.document.train:
            step = replace(step, overrides={**step.overrides, TRAINING: False})
        try:
            spec = self._resolve_step(bound, assumed_dtype, early, step)
        except SpecError as error:
            error.cause += batches.context_of(batch)
            raise
        return batches.joined(spec, batch)

    def _resolve_steps(
        self, bound: Mapping[str, Source], assumed_dtype: DType | None, early: bool, step: Step
    ) -> Spec:
        spec = self._resolve_step(bound, assumed_dtype, early, step)
        if not (changed := spec.changed_states):
            return spec
        try:
            later = self._resolve_step(
                bound, assumed_dtype, early, spec.step_with({**step.carried, **changed})
            )
        except SpecError as error:
            shapes = ", ".join(f"'{name}' is {list(each.tensor.shape)}" for name, each in changed.items())
            raise SpecError(f"{error.cause} (after the first step, when {shapes})", error.location) from None
        spec = replace(spec, following=later)
        spec.check_later_steps()
        return spec

    def _resolve_step(
        self, bound: Mapping[str, Source], assumed_dtype: DType | None, early: bool, step: Step
    ) -> Spec:
        root = self.document.root
        given, params, ranges = self._params(bound, step)
        labels = self.document.labels(params)
        self.document.sweep(params)
        settings, steps = self._settings(params), self._steps(params)

        weights = list(read_weights(self.parts.weights, root.child("weights"), params, self.files))
        inputs = Inputs(
            self.files,
            weights,
            params,
            params,
            ranges,
            settings.seed,
            bound,
            step.carried,
            assumed_dtype,
            early,
            trains=self.document.train is not None,
            validates=step.validates,
        )
        finished, ranges = self._ranged_graph(inputs, given, settings, steps)
        graph, settled = finished.ranged.graph, finished.inputs
        for name in bound:
            if name in graph.tensors and name not in settled:
                raise SpecError(f"'{name}' cannot be bound, since an operator writes it")
            if name not in finished.declared_inputs and not inputs.find_weights(name):
                raise SpecError(unknown("input", name, finished.declared_inputs))
        for name in settings.expect.metrics.keys() - finished.metrics.keys():
            cause = f"expect: {unknown('metric', name, finished.metrics)}"
            raise SpecError(cause, root.nearest("expect", "metrics").key_location(name))
        for name in () if self.document.batches else finished.collected:
            cause = f"tensor '{name}': 'collect' needs 'batches'; to keep each step's value, use 'record'"
            raise SpecError(cause, root.nearest("tensors", name, "collect").location)
        return Spec(
            name=labels.name or self.document.stem,
            description=labels.description,
            tags=tuple(labels.tags),
            seed=settings.seed,
            params=params,
            given_params=given,
            options=settings.options,
            expect=settings.expect,
            ranged=finished.ranged,
            ranges=ranges,
            inputs=settled,
            weights=weights,
            definition=self,
            steps=steps,
            states=finished.states,
            outputs=finished.outputs,
            recorded=finished.recorded,
            collected=finished.collected,
            metrics=finished.metrics,
            shown=finished.shown,
            training=self._training(params),
        )

    def _ranged_graph(
        self, inputs: Inputs, given: Params, settings: Settings, steps: Steps
    ) -> tuple[FinishedGraph, Ranges]:
        """For the widest ranges that settle whatever the spec asks of its sizes. Each is built only once."""

        def built(ranges: Ranges, earlier: FinishedGraph | None) -> FinishedGraph:
            ranged = self._with_ranges(inputs, given, ranges)
            reused = earlier.with_inputs(ranged) if earlier and ranges.are_open else None
            return reused or self._build_graph(ranged, settings, steps)

        if not inputs.ranges.are_open:
            return built(inputs.ranges, None), inputs.ranges
        fixed = {name: value for name, value in given.items() if name not in inputs.ranges.sizes}
        kind = repr((fixed, settings.seed, steps.until, self._fixed_shapes(inputs)))
        return self._graphs.widest(inputs.ranges, kind, built)

    def _fixed_shapes(self, inputs: Inputs) -> object:
        """All that the arrays and the states decide of the graph, but for its run-time sizes."""

        def is_declared(name: str) -> bool:
            return name in self.parts.tensors and self.parts.tensors[name].child("shape") is not None

        arrays = [
            (name, source.dtype.value, is_declared(name) or source.shape)
            for name, source in inputs.bound.items()
            if isinstance(source, Promised)
        ]
        states = [
            (name, [axis in each.open_axes or size for axis, size in enumerate(each.tensor.shape)])
            for name, each in inputs.carried.items()
        ]
        return sorted(arrays), sorted(states), inputs.assumed_dtype, inputs.is_early, inputs.validates

    def _with_ranges(self, inputs: Inputs, given: Params, ranges: Ranges) -> Inputs:
        if not ranges.are_open:
            return replace(inputs, ranges=ranges)
        return replace(
            inputs,
            ranges=ranges,
            ranged_params=resolve_params(self.parts.params, {**given, **ranges.sizes}, {}),
        )

    def _build_graph(self, inputs: Inputs, settings: Settings, steps: Steps) -> FinishedGraph:
        root, params = self.document.root, inputs.ranged_params
        tensors = named_entries(root.nearest("tensors"), self.parts.tensors, params)
        draft = DraftGraph(inputs, {name: inputs.declare(name, node, {}) for name, node in tensors.items()})
        expected = root.nearest("expect", "tensors")
        kept = [Need(name, expected.key_location(name)) for name in settings.expect.tensors]
        kept += [Need(name, None) for name in self._keep]
        until = Need(steps.until, root.nearest("steps", "until").location) if steps.until else None
        jobs = Expander(draft, self._blocks, params).top_level(self._statements)
        training = self._training(params)
        step = Job(TrainingStep(draft, training, params).expand()) if training else None
        finished = draft.build(jobs, step, kept, until, root.nearest("tensors").location)
        for weights in inputs.weights:
            if training and not weights.is_included:
                weights.refuse_idle_patterns(draft.trainable)
            if weights.fields.strict:
                finished.check_strict(weights)
        return finished

    def _params(self, bound: Mapping[str, Source], step: Step) -> tuple[Params, Params, Ranges]:
        """Those that the caller set or that arrays decide, all of them, and the run-time sizes."""
        known = self._known_params
        batch_size = size_param(node, self.parts.tensors) if (node := self.document.batches) else None
        inferred, from_arrays = infer_dimensions(
            self.parts, self._given, known, bound, self.files, step.carried, batch_size
        )
        given = {**step.params, **self._given, **inferred, **step.overrides}
        params = resolve_params(self.parts.params, given, {})
        refuse_missing_params(self.parts, params)
        # At its default, a param keeps the plan that was made for that value.
        varying = (
            name for name in {*from_arrays, *step.varying} if not is_equal(known.get(name), given[name])
        )
        return given, params, choose_ranges(self.document.root, params, varying, step.carried.values())

    def has_free_sizes(self, spec: Spec) -> bool:
        """Whether arrays may give the inputs of a resolved spec other sizes than it has."""
        nodes = named_entries(self.document.root, self.parts.tensors, spec.params)
        declared = (nodes[name] for name in spec.ranged.graph.inputs if name in nodes)
        return any(param not in self._given for node in declared for _, param in dimensions_of(node))

    def fits_declaration(self, first: Spec, state: str, shape: Shape) -> bool:
        """Whether a state of a resolved spec could have been bound to an array of this shape."""
        declared = first.inputs[state].tensor.shape
        node = named_entries(self.document.root, self.parts.tensors, first.params).get(state)
        free = {axis for axis, param in (dimensions_of(node) if node else ()) if param not in self._given}
        return len(shape) == len(declared) and all(
            axis in free or shape[axis] == extent for axis, extent in enumerate(declared)
        )

    def _steps(self, params: Params) -> Steps:
        node = self.document.root.child("steps")
        if node is None or node.is_null:
            return Steps()
        written = substitute(node, params)
        steps = validate(Steps, written if isinstance(written, dict) else {"count": written}, node, "steps")
        if steps.epochs and not self.document.batches:
            raise SpecError(
                "steps: 'epochs' needs 'batches'; without them, give a 'count'", node.key_location("epochs")
            )
        return steps

    def _training(self, params: Params) -> Training | None:
        node = self.document.train
        return read_training(node, params, self._blocks) if node else None

    def _settings(self, params: Params) -> Settings:
        root = self.document.root
        nodes = {key: node for key in Settings.model_fields if (node := root.child(key))}
        written = {key: _settings_value(key, node, params) for key, node in nodes.items() if not node.is_null}
        return validate(Settings, written, root, "")


def _settings_value(key: str, node: YamlNode, params: Params) -> Any:
    """The text of an expected error is prose, in which a `$` needs no escape."""
    error = node.child("error") if key == "expect" else None
    if error is None:
        return substitute(node, params)
    others = YamlNode({name: child for name, child in node.value.items() if name != "error"}, node.origin)
    return {**substitute(others, params), "error": error.plain()}


def _read_given(params: Params) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise SpecError(f"params must be a mapping from names to values, not a {type(params).__name__}")
    given: dict[str, Any] = from_python(params, Origin(None, Path())).plain()
    return {name: check_size(value) for name, value in given.items()}
