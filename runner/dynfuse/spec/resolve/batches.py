"""What a spec's `batches` asks for: the data sets, their division, and the step that sees a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Shape
from dynfuse.spec.language.constant_expressions import Params
from dynfuse.spec.language.params import named_entries, standing_alone, substitute
from dynfuse.spec.language.sections import Batching, Steps
from dynfuse.spec.language.validation import unknown, validate
from dynfuse.spec.resolve.dimensions import dimensions_of
from dynfuse.spec.resolve.inputs import Declared, Input, Inputs
from dynfuse.spec.resolve.states import Carried, Step
from dynfuse.spec.resolve.training import PREFIX as TRAIN_PREFIX
from dynfuse.spec.yaml.nodes import YamlNode

if TYPE_CHECKING:
    from dynfuse.spec.resolve.spec import Spec

#: The run-time size of a batch, unless a param stands for it.
_SIZE = "batch size"


@dataclass(frozen=True)
class Batch:
    """All that a step's graph knows of its examples."""

    size: int
    #: Those of one example, for each batched input in order.
    shapes: tuple[Shape, ...]
    validates: bool = False


@dataclass(frozen=True)
class Split:
    """The examples to train on, or those to validate on."""

    #: Each has a whole data set.
    inputs: Mapping[str, Input]
    positions: range
    size: int
    validates: bool = False

    @property
    def steps(self) -> int:
        return -(-len(self.positions) // self.size)

    @property
    def batches(self) -> list[Batch]:
        """The first, and the last if it is smaller. Examples that differ have the first one's shape."""
        count, shapes = len(self.positions), tuple(each.tensor.shape[1:] for each in self.inputs.values())
        sizes = dict.fromkeys([min(self.size, count), count % self.size])
        return [Batch(size, shapes, self.validates) for size in sizes if size]


@dataclass(frozen=True, eq=False)
class Batches:
    fields: Batching
    node: YamlNode
    training: Split
    validation: Split | None
    #: For each batched input, the names of the run-time sizes along the axes that change from step to step.
    size_names: Mapping[str, Mapping[int, str]]
    #: Those of these names that are the spec's params.
    params: frozenset[str]
    #: Resolves the step that sees a batch.
    resolve: Callable[["Batches", Batch], "Spec"] = field(repr=False)

    @property
    def count(self) -> int:
        return len(self.training.positions)

    @property
    def validation_count(self) -> int:
        return len(self.validation.positions) if self.validation else 0

    @property
    def steps_per_epoch(self) -> int:
        return self.training.steps

    @property
    def held_out(self) -> Mapping[str, Input]:
        """The validation data, where it has sources of its own."""
        return self.validation.inputs if self.validation and isinstance(self.fields.validation, dict) else {}

    def refusal(self, cause: str, *keys: str) -> SpecError:
        return _refusal(self.node, cause, *keys)

    def split_of(self, batch: Batch) -> Split:
        return self.validation if self.validation and batch.validates else self.training

    def context_of(self, batch: Batch) -> str:
        """What an error adds, if it is not the first step's."""
        if batch == self.training.batches[0]:
            return ""
        shapes = zip(self.fields.of, batch.shapes, strict=True)
        listed = ", ".join(f"'{name}' is {[batch.size, *shape]}" for name, shape in shapes)
        return f" (in a batch {'to validate on' if batch.validates else 'after the first'}, when {listed})"

    def joined(self, spec: "Spec", batch: Batch) -> "Spec":
        """The step that `step_for` has given, with its data sets and with a count in place of epochs."""
        for name, carried in spec.changed_states.items():
            shapes = f"{list(spec.inputs[name].tensor.shape)} to {list(carried.tensor.shape)}"
            cause = f"tensor '{name}': with 'batches' a state keeps its shape, but this goes from {shapes}"
            raise SpecError(cause, spec.states[name].location)
        for name in spec.collected:
            if (shape := spec.graph.tensors[name].shape)[:1] != (batch.size,):
                cause = f"a collected tensor has a row for each of a batch's {batch.size} examples"
                raise SpecError(
                    f"tensor '{name}': {cause}, but this is {list(shape)}", spec.place_of(name, "collect")
                )
        inputs, steps = dict(spec.inputs), spec.steps
        for name, entry in self.split_of(batch).inputs.items():
            inputs[name] = replace(entry, tensor=inputs[name].tensor, whole=entry.tensor)
        if "count" not in steps.model_fields_set:
            steps = Steps(count=(steps.epochs or 1) * self.steps_per_epoch, until=steps.until)
        return replace(spec, inputs=inputs, steps=steps, batches=self, batch=batch)

    def check_fits(self, first: "Spec", other: "Spec") -> None:
        """What outlasts a step must not depend on the batch."""
        assert other.batch
        context = self.context_of(other.batch)
        for name in () if other.batch.validates else (*first.recorded, *first.collected):
            start = int(name in first.collected)
            before, after = (list(step.graph.tensors[name].shape[start:]) for step in (first, other))
            if before != after:
                role = "a row of a collected tensor" if start else "a recorded tensor"
                cause = f"tensor '{name}': {role} has one shape, but this goes from {before} to {after}"
                raise SpecError(cause + context, first.place_of(name))
        for name, entry in other.inputs.items():
            if entry.is_constant or entry.whole or name.startswith(TRAIN_PREFIX):
                continue
            own = first.inputs.get(name)
            if not own or own.tensor != entry.tensor or (own != entry and name not in first.states):
                cause = (
                    f"tensor '{name}': an input or a state is the same in every step, but this one changes"
                )
                raise SpecError(f"{cause}{context}; compute it with an operator", entry.location)

    def step_for(self, batch: Batch, params: Params) -> Step:
        """Full batches to train on have kernels of their own. All others share those of a range of sizes."""
        is_full = not batch.validates and batch.size == min(self.fields.size, self.count)
        carried, sizes = {}, dict[str, int]()
        for (name, entry), shape in zip(self.training.inputs.items(), batch.shapes, strict=True):
            tensor = replace(entry.tensor, shape=(batch.size, *shape))
            names = {axis: each for axis, each in self.size_names[name].items() if axis or not is_full}
            carried[name] = Carried(tensor, tuple(names), names)
            for axis, each in self.size_names[name].items():
                if sizes.setdefault(each, tensor.shape[axis]) != tensor.shape[axis]:
                    saying = f"an example of '{name}', shaped {list(shape)}, makes the param '{each}'"
                    raise self.refusal(
                        f"{saying} {tensor.shape[axis]}, but another input makes it {sizes[each]}"
                    )
        overrides = {name: sizes[name] for name in self.params}
        return Step(carried, params, overrides=overrides, validates=batch.validates)


def _refusal(node: YamlNode, cause: str, *keys: str) -> SpecError:
    return SpecError(f"batches: {cause}", node.nearest(*keys).location)


def read_batching(node: YamlNode, params: Params) -> Batching:
    return validate(Batching, substitute(node, params), node, "batches")


def size_param(node: YamlNode, tensors: Mapping[str, YamlNode]) -> str | None:
    """The param that is both `size` and the first dimension of a tensor. It follows the real size."""
    param = standing_alone(node.nearest("size").value)
    return param if param and any((0, param) in dimensions_of(each) for each in tensors.values()) else None


def read_batches(
    fields: Batching,
    node: YamlNode,
    tensors: Mapping[str, YamlNode],
    settler: Inputs,
    resolve: Callable[[Batches, Batch], "Spec"],
) -> Batches:
    nodes = named_entries(node, tensors, settler.params)
    for name in fields.of:
        if name not in nodes:
            raise _refusal(node, unknown("input", name, nodes), "of")
    declared = {name: settler.declare(name, nodes[name], {}) for name in fields.of}
    training = _split(declared, fields, node, settler)
    validation = None
    if isinstance(fields.validation, dict):
        others = {name: _with_validation_data(each, fields, node) for name, each in declared.items()}
        # Another seed, or random data would be the training examples again.
        settler = replace(settler, bound={}, seed=settler.seed + 1, weights=[])
        dtypes = {name: each.tensor.dtype for name, each in training.inputs.items()}
        others = {name: _changed(each, dtype=dtypes[name]) for name, each in others.items()}
        validation = replace(_split(others, fields, node, settler), validates=True)
    elif fields.validation:
        count = len(training.positions)
        if not 0 < (kept := count - round(count * fields.validation)) < count:
            use = "validate" if kept else "train"
            raise _refusal(
                node, f"a share of {fields.validation} of {count:,} leaves none to {use} on", "validation"
            )
        validation = replace(training, positions=range(kept, count), validates=True)
        training = replace(training, positions=range(kept))

    first = size_param(node, {name: nodes[name] for name in fields.of})
    names, params = {}, {first} if first else set[str]()
    for name, each in declared.items():
        dimensions = dict(dimensions_of(each.node))
        axes = _varying_axes(each, training, validation, fields, node)
        names[name] = {0: first or _SIZE} | {x: dimensions.get(x, f"{name}.shape[{x}]") for x in axes}
        params.update(dimensions[axis] for axis in axes if axis in dimensions)
    return Batches(fields, node, training, validation, names, frozenset(params), resolve)


def _changed(declared: Declared, **fields: object) -> Declared:
    return replace(declared, fields=declared.fields.model_copy(update=fields))


def _with_validation_data(declared: Declared, fields: Batching, node: YamlNode) -> Declared:
    assert isinstance(fields.validation, dict)
    data, own = fields.validation[declared.name], node.nearest("validation", declared.name)
    # Where its paths start, and where its faults are shown.
    placed = YamlNode({"data": own}, own.origin)
    placed.line, placed.column = own.line, own.column
    has_shape = data.random is None and data.fill is None
    return replace(_changed(declared, data=data, **{"shape": None} if has_shape else {}), node=placed)


def _split(declared: Mapping[str, Declared], fields: Batching, node: YamlNode, settler: Inputs) -> Split:
    inputs = {}
    for name, each in declared.items():
        for key in ("constant", "trainable", "next"):
            if getattr(each.fields, key):
                raise each.refusal(f"it is under 'batches', so it cannot have '{key}'", key)
        inputs[name] = entry = settler.settle_data_set(each, fields.size)
        if not entry.tensor.shape or not entry.tensor.shape[0]:
            raise each.refusal(
                f"it is under 'batches', but its shape {list(entry.tensor.shape)} has no examples"
            )
    (first, count), *others = ((name, entry.tensor.shape[0]) for name, entry in inputs.items())
    for name, length in others:
        if length != count:
            cause = f"batches: '{first}' has {count:,} examples, but '{name}' has {length:,}"
            raise SpecError(cause, inputs[name].location)
    return Split(inputs, range(count), fields.size)


def _varying_axes(
    declared: Declared, training: Split, validation: Split | None, fields: Batching, node: YamlNode
) -> list[int]:
    """Those along which the examples of one input differ, which they may if each is a batch by itself."""
    name, entries = declared.name, [each.inputs[declared.name] for each in (training, validation) if each]
    own, other = entries[0].tensor.shape, entries[-1].tensor.shape
    axes = {axis for entry in entries if entry.source for axis in entry.source.varying_axes}
    if axes and fields.size != 1:
        which = next(filter(None, (entry.source and entry.source.difference for entry in entries)))
        raise _refusal(
            node, f"the examples of '{name}' differ in shape, so 'size' must be 1: {which}", "size"
        )
    if len(own) != len(other) or (own[1:] != other[1:] and fields.size != 1):
        cause = f"an example of '{name}' is {list(own[1:])}, but one to validate on is {list(other[1:])}"
        raise _refusal(node, cause, "validation", name)
    axes.update(axis for axis in range(1, len(own)) if own[axis] != other[axis])
    if declared.fields.shape is not None and (fixed := axes - dict(dimensions_of(declared.node)).keys()):
        raise declared.refusal(
            f"its examples differ along axis {min(fixed)}, so a param must stand there", "shape"
        )
    return sorted(axes)
