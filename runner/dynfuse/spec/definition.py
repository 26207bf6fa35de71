"""From a document to a spec with a graph. One definition gives a spec for each set of input shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.graph.model import Graph
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.spec.assembly import Assembly
from dynfuse.spec.calls import Expander
from dynfuse.spec.constants import Params, check_size
from dynfuse.spec.data.files import Files
from dynfuse.spec.data.sources import Source, Stored, inline, stored
from dynfuse.spec.dimensions import infer_dimensions, refuse_missing_params
from dynfuse.spec.document import Document
from dynfuse.spec.includes import ModelLoader, join
from dynfuse.spec.limits import check_expansion
from dynfuse.spec.models import Expect, Lock, Options, Settings
from dynfuse.spec.params import named_entries, placed, resolve_params, standing_alone, substitute
from dynfuse.spec.scheduler import Need
from dynfuse.spec.statements import Blocks, read_statement
from dynfuse.spec.tensors import Input, Inputs, read_declaration
from dynfuse.spec.validation import unknown, validate
from dynfuse.spec.weights import WeightsFile, read_weights
from dynfuse.spec.yaml_nodes import Origin, YamlNode, from_python


@dataclass(frozen=True)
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
    graph: Graph
    #: The graph's inputs and constants.
    inputs: Mapping[str, Input]
    #: The spec's own file, if it has one, and then those of its includes.
    weights: Sequence[WeightsFile]
    definition: "Definition"
    #: What a model calls the outputs that are also its inputs, and so have other names in the graph.
    output_aliases: Mapping[str, str] = field(default_factory=dict)

    def aliased(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {self.output_aliases.get(name, name): array for name, array in outputs.items()}

    @property
    def warnings(self) -> list[str]:
        """Of whatever the inputs' files hold that their tensors do not get."""
        return [
            f"tensor '{name}': {warning}"
            for name, entry in self.inputs.items()
            if entry.source
            for warning in entry.source.warnings(entry.tensor)
        ]

    def load(self, name: str) -> Array:
        """An input's or a constant's data."""
        return self.source(name).load(self.inputs[name].tensor)

    def source(self, name: str) -> Source:
        entry = self.inputs[name]
        if entry.source is None:
            role = "constant" if entry.is_constant else "input"
            raise SpecError(f"the {role} '{name}' is not bound, and has no data", entry.location)
        return entry.source

    def expected(self, name: str) -> Array:
        """What `expect.tensors` wants: a file's array as stored, or the values in the tensor's dtype."""
        wanted = self.expect.tensors[name]
        node = self.definition.document.root.nearest("expect", "tensors", name)
        dtype = self.graph.tensors[name].dtype
        with placed(node):
            if wanted.file is not None:
                entry = stored(self.definition.files.open(wanted.file, node.origin.folder), wanted.key, name)
                return entry.file.read(entry.key, dtype)
            source = inline(wanted.values, node.location)
            return source.load(Tensor(name, source.shape, dtype))


class Definition:
    """A spec with its includes and the caller's params. Not for several threads at once."""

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
            raise SpecError(
                "a spec needs 'operators', a list of one or more", root.nearest("operators").location
            )
        for name in self._given:
            if name not in parts.params:
                raise SpecError(unknown("param", name, parts.params), root.nearest("params").location)
        for name in root.mapping("sweep"):
            if name not in parts.params:
                cause = f"sweep: {unknown('param', name, parts.params)}"
                raise SpecError(cause, root.nearest("sweep").key_location(name))
        lock = root.child("lock")
        self.lock = validate(Lock, lock.plain(), lock, "lock") if lock and not lock.is_null else Lock()
        self.files = Files(self.lock.revisions)
        self._known_params = resolve_params(parts.params, self._given, {})
        self._blocks = Blocks(parts.blocks)
        check_expansion(len(parts.operators))
        self._statements = [read_statement(self._entry(node)) for node in parts.operators]

    def _entry(self, node: YamlNode) -> YamlNode:
        if not standing_alone(node.value):
            return node
        entry = from_python(substitute(node, self._known_params), node.origin)
        entry.line, entry.column = node.line, node.column
        return entry

    def file_source(self, tensor: str, file: str) -> Stored:
        """A file to bind a tensor to, relative to the working directory."""
        return stored(self.files.open(file, Path.cwd()), None, tensor)

    def resolve(
        self,
        bound: Mapping[str, Source] | None = None,
        assumed_dtype: DType | None = DType.F32,
        *,
        early: bool = False,
    ) -> Spec:
        """`bound` overrides tensors' data. Raises `UnboundError` if the graph needs another array.

        `early` says that the caller may yet bind more arrays.
        """
        bound, root = bound or {}, self.document.root
        given, params = self._params(bound)
        labels = self.document.labels(params)
        self.document.sweep(params)
        settings = self._settings(params)

        tensors = named_entries(root.nearest("tensors"), self.parts.tensors, params)
        weights = list(read_weights(self.parts.weights, root.child("weights"), params, self.files))
        inputs = Inputs(self.files, weights, params, settings.seed, bound, assumed_dtype, early)
        assembly = Assembly(
            inputs, {name: read_declaration(name, node, params) for name, node in tensors.items()}
        )
        expected = root.nearest("expect", "tensors")
        kept = [Need(name, expected.key_location(name)) for name in settings.expect.tensors]
        kept += [Need(name, None) for name in self._keep]
        jobs = Expander(assembly, self._blocks, params).top_level(self._statements)
        graph = assembly.build(jobs, kept, root.nearest("tensors").location)
        for name in bound:
            if name in graph.tensors and name not in assembly.inputs:
                raise SpecError(f"'{name}' cannot be bound, since an operator writes it")
            if name not in assembly.inputs and not inputs.find_weights(name):
                raise SpecError(unknown("input", name, assembly.inputs))
        return Spec(
            labels.name or self.document.stem,
            labels.description,
            tuple(labels.tags),
            settings.seed,
            params,
            given,
            settings.options,
            settings.expect,
            graph,
            assembly.inputs,
            weights,
            self,
        )

    def _params(self, bound: Mapping[str, Source]) -> tuple[Params, Params]:
        """Those that the caller set or that arrays decide, and all of them."""
        given = self._given | infer_dimensions(self.parts, self._given, self._known_params, bound, self.files)
        params = resolve_params(self.parts.params, given, {})
        refuse_missing_params(self.parts, params)
        return given, params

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
