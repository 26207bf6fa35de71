"""The shapes that results have without their padding, and that states have in the following step."""

from collections.abc import Callable
from functools import cache

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Tensor
from dynfuse.spec.resolve.buckets import differing_sizes
from dynfuse.spec.resolve.spec import Spec
from dynfuse.spec.resolve.states import Carried


class ExactShapes:
    """Where declarations leave a padded shape in doubt, the graph is built again without padding."""

    def __init__(self, spec: Spec, unpadded: Callable[[], Spec]) -> None:
        self._spec = spec
        self._unpadded = cache(unpadded)
        pairs = [(size, spec.buckets.exact[name]) for name, size in spec.buckets.in_use.items()]
        for entry in spec.inputs.values():
            pairs += [(entry.tensor.shape[axis], size) for axis, size in entry.sizes.items()]
        self._padded_extents = {extent for extent, size in pairs if extent != size}

    def of_outputs(self) -> dict[str, Shape]:
        spec, shapes = self._spec, {}
        for name in spec.outputs:
            shape = spec.graph.tensors[name].shape
            if name in spec.output_shapes:
                shapes[name] = spec.output_shapes[name]
            else:
                shapes[name] = shape if self._padded_extents.isdisjoint(shape) else self._exact(name)
        return shapes

    def of_changed_states(self) -> dict[str, Carried]:
        spec, changed = self._spec, {}
        for name, state in spec.states.items():
            entry, padded = spec.inputs[name], spec.graph.tensors[state.next].shape
            settled = {1, *(size for axis, size in enumerate(entry.shape) if axis not in entry.sizes)}
            is_settled = not self._padded_extents or settled.issuperset(padded)
            shape = padded if is_settled else self._exact(state.next)
            if (padded, shape) != (entry.tensor.shape, entry.shape):
                tensor = Tensor(name, padded, entry.tensor.dtype)
                changed[name] = Carried(tensor, differing_sizes(padded, shape))
        return changed

    def _exact(self, name: str) -> Shape:
        padded, exact = self._spec.graph.tensors[name], self._unpadded().graph.tensors.get(name)
        if not (
            exact
            and len(exact.shape) == len(padded.shape)
            and all(size <= extent for size, extent in zip(exact.shape, padded.shape, strict=True))
        ):
            location = self._spec.definition.document.root.nearest("buckets").location
            cause = f"buckets: '{name}' is shaped {list(padded.shape)}, and no cropping undoes its padding"
            raise SpecError(cause, location)
        return exact.shape


def check_later_steps(first: Spec, later: Spec) -> None:
    for name, carried in later.changed_states.items():
        shapes = (first.inputs[name].shape, later.inputs[name].shape, carried.shape)
        raise SpecError(
            f"tensor '{name}': a state's shape may change in the first step only, but this one keeps"
            f" changing: {', then '.join(str(list(shape)) for shape in shapes)}",
            first.states[name].location,
        )
    for name in first.recorded:
        before, after = first.output_shapes[name], later.output_shapes[name]
        if before == after:
            before, after = first.graph.tensors[name].shape, later.graph.tensors[name].shape
        if before != after:
            raise SpecError(
                f"tensor '{name}': a recorded tensor has one shape, but this one is {list(before)} in the"
                f" first step and {list(after)} in the others",
                first.place_of_record(name),
            )
