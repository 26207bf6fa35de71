"""Basic indexing, as a slice and then a reshape."""

from collections.abc import Sequence
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Shape
from dynfuse.spec.constants import whole_number


def indexing_steps(shape: Shape, items: Sequence[Any]) -> list[tuple[str, dict[str, Any]]]:
    """The operators, with their attributes, that compute `x[items]`."""
    axes = iter(enumerate(shape))
    cuts: dict[int, range] = {}
    result: list[int] = []
    for item in _for_every_axis(items, len(shape)):
        if item is None:
            result.append(1)
            continue
        axis, extent = next(axes)
        if isinstance(item, slice):
            kept = range(extent)[item]
            result.append(len(kept))
        elif -extent <= (index := whole_number(item)) < extent:
            kept = range(index % extent, index % extent + 1)
        else:
            raise SpecError(f"index {index} is out of range for axis {axis} of the shape {list(shape)}")
        if kept != range(extent):
            cuts[axis] = kept if len(kept) > 1 else range(kept[0], kept[0] + 1) if kept else range(0)

    steps: list[tuple[str, dict[str, Any]]] = []
    if cuts:
        # A backward range that ends at -1 runs past element 0, but as a slice's end -1 is the last element.
        ends = [cut.stop if cut.stop >= 0 else -shape[axis] - 1 for axis, cut in cuts.items()]
        starts, strides = [cut.start for cut in cuts.values()], [cut.step for cut in cuts.values()]
        steps.append(("slice", {"starts": starts, "ends": ends, "axes": list(cuts), "steps": strides}))
    if result != [len(cuts[axis]) if axis in cuts else extent for axis, extent in enumerate(shape)]:
        steps.append(("reshape", {"shape": result}))
    return steps or [("identity", {})]


def _for_every_axis(items: Sequence[Any], rank: int) -> list[Any]:
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    indexed = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise SpecError("an index can have only one '...'")
    if indexed > rank:
        raise SpecError(f"too many indices: {indexed} for a tensor of rank {rank}")
    position = ellipses[0] if ellipses else len(items)
    return [*items[:position], *[slice(None)] * (rank - indexed), *items[position + 1 :]]
