"""NumPy's indexing, as a slice and a reshape, and then a gather if one index is a tensor."""

from collections.abc import Sequence
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.ops.views import sliced_range
from dynfuse.spec.language.constant_expressions import whole_number

#: An operator's name, and its attributes.
Step = tuple[str, dict[str, Any]]


def indexing_steps(shape: Shape, items: Sequence[Any]) -> list[Step]:
    """The operators that compute `x[items]`, each from the result of the one before."""
    tensors = [item for item in items if isinstance(item, Tensor)]
    if not tensors:
        return _basic_steps(shape, items) or [("identity", {})]
    if len(tensors) > 1:
        raise SpecError("only one index may be a tensor; for several, use gather_nd")
    return _gathering_steps(shape, items, tensors[0])


def _gathering_steps(shape: Shape, items: Sequence[Any], indices: Tensor) -> list[Step]:
    if not indices.dtype.is_integer:
        hint = "to choose by a mask, use where" if indices.dtype is DType.BOOL else "convert it with cast"
        raise SpecError(f"an index tensor must be integers, but '{indices.name}' is {indices.dtype}; {hint}")
    steps = _basic_steps(shape, [slice(None) if item is indices else item for item in items])
    kept = [item for item in _for_every_axis(items, len(shape)) if item is indices or _is_basic(item)]
    axis = kept.index(indices)
    steps.append(("gather", {"axis": axis}))
    # As in NumPy, the tensor's axes go first if something stands between it and a number.
    picks = [position for position, item in enumerate(items) if not _is_basic(item)]
    if axis and indices.shape and picks[-1] - picks[0] >= len(picks):
        end, rank = axis + len(indices.shape), len(kept) - 1 + len(indices.shape)
        steps.append(("transpose", {"perm": [*range(axis, end), *range(axis), *range(end, rank)]}))
    return steps


def _is_basic(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _basic_steps(shape: Shape, items: Sequence[Any]) -> list[Step]:
    axes = iter(enumerate(shape))
    cuts: dict[int, slice] = {}
    sliced, result = list(shape), list[int]()
    for item in _for_every_axis(items, len(shape)):
        if item is None:
            result.append(1)
            continue
        axis, extent = next(axes)
        if isinstance(item, slice):
            start, count = sliced_range(extent, item)
            step = 1 if count in (0, 1) else item.step or 1
            result.append(count)
        elif -extent <= (index := whole_number(item)) < extent:
            start, count, step = index + extent if index < 0 else index, 1, 1
        else:
            raise SpecError(f"index {index} is out of range for axis {axis} of the shape {list(shape)}")
        if (count, step) != (extent, 1):
            # A backward slice may run past element 0, but as a slice's end -1 is the last element.
            stop = start + (count - 1) * step + (1 if step > 0 else -1 - extent)
            cuts[axis], sliced[axis] = slice(0, 0, 1) if count == 0 else slice(start, stop, step), count

    steps: list[Step] = []
    if cuts:
        starts, ends, strides = map(
            list, zip(*((x.start, x.stop, x.step) for x in cuts.values()), strict=True)
        )
        steps.append(("slice", {"starts": starts, "ends": ends, "axes": list(cuts), "steps": strides}))
    if result != sliced:
        steps.append(("reshape", {"shape": result}))
    return steps


def _for_every_axis(items: Sequence[Any], rank: int) -> list[Any]:
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    indexed = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise SpecError("an index can have only one '...'")
    if indexed > rank:
        raise SpecError(f"too many indices: {indexed} for a tensor of rank {rank}")
    position = ellipses[0] if ellipses else len(items)
    return [*items[:position], *[slice(None)] * (rank - indexed), *items[position + 1 :]]
