"""The checks that shape rules are made of. Each raises a `SpecError` that names the cause."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, TypeVar

from dynfuse.errors import SpecError
from dynfuse.ir.bounded import Bounded, require_values
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import Size, Symbolic, agree, equal, may, where

T = TypeVar("T")


def require(condition: object, cause: str) -> None:
    if not may(condition):
        raise SpecError(cause)


def require_rank(tensor: Tensor, role: str, rank: int, layout: str) -> None:
    require(len(tensor.shape) == rank, f"{role} must be shaped {layout}, but is {list(tensor.shape)}")


def require_shape(tensor: Tensor | None, role: str, shape: Shape) -> None:
    if tensor is not None:
        require(
            agree(tensor.shape, shape), f"{role} must be shaped {list(shape)}, but is {list(tensor.shape)}"
        )


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        own in (1, wanted) or agree(own, 1) or agree(own, wanted) for own, wanted in pairs
    )


def require_broadcast(tensor: Tensor | None, role: str, target: Shape) -> None:
    if tensor is not None:
        cause = f"cannot broadcast {role}, shaped {list(tensor.shape)}, to {list(target)}"
        require(broadcasts_to(tensor.shape, target), cause)


def broadcast_size(a: Size, b: Size) -> Any:
    """That of two which broadcast. A plain size other than 1 settles it."""
    if b in (a, 1):
        return a
    a, b = (b, a) if isinstance(a, Symbolic) else (a, b)
    return where(equal(a, 1), b, a)


def broadcast_shape(shapes: Sequence[Sequence[Any]], role: str = "shapes") -> Shape:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    result = tuple(reduce(broadcast_size, column) for column in columns)[::-1]
    if not all(broadcasts_to(tuple(shape), result) for shape in shapes):
        raise SpecError(f"cannot broadcast {role} {' and '.join(str(list(shape)) for shape in shapes)}")
    return result


def resolve_axis(axis: int, shape: Shape) -> int:
    """An axis, counted from the front."""
    require(-len(shape) <= axis < len(shape), f"axis {axis} is out of range for shape {list(shape)}")
    require_values(axis)
    return axis % len(shape)


def resolve_axes(axes: Iterable[int] | None, shape: Shape) -> tuple[int, ...]:
    """Distinct axes in the order given; None means them all."""
    resolved = [resolve_axis(axis, shape) for axis in (range(len(shape)) if axes is None else axes)]
    require(len(set(resolved)) == len(resolved), f"an axis is repeated in {resolved}")
    return tuple(resolved)


def holds(dtype: DType, number: float) -> bool:
    """A float holds any number, if only rounded. An integer must hold all the values of a run-time size."""
    if isinstance(number, Bounded):
        return dtype.is_float or (
            number.is_whole and dtype.lowest <= number.low and number.high <= dtype.highest
        )
    return dtype.is_float or (dtype.lowest <= number <= dtype.highest and number == int(number))


def held(number: float, dtype: DType, role: str = "the number") -> float:
    """A number as a tensor of `dtype` would hold it, were floats not rounded."""
    if isinstance(number, Bounded) and not dtype.is_float:
        # Unlike `holds`, this comparison cuts a range where the dtype ends.
        fits = dtype.is_integer and number.is_whole and dtype.lowest <= number <= dtype.highest
        return number if fits else int(number)
    if isinstance(number, Symbolic):
        return number
    if dtype.is_float:
        try:
            return float(number)
        except OverflowError:
            raise SpecError(f"{role} is too large for {dtype}") from None
    if not holds(dtype, number):
        raise SpecError(f"{dtype} cannot hold {role} {number}; cast the tensor to a dtype that can")
    return bool(number) if dtype is DType.BOOL else int(number)


def an_axis_of(extent: int) -> str:
    """For a kernel's message, which is the same for every run-time size."""
    return "its axis" if isinstance(extent, Bounded) else f"an axis of size {extent}"


def replaced(items: Sequence[T], position: int, *values: T) -> tuple[T, ...]:
    """A shape or indices with `values` in place of the item at `position`."""
    return (*items[:position], *values, *items[position + 1 :])


def inverse_order(order: Sequence[int]) -> list[int]:
    """The permutation that undoes a transpose."""
    return [order.index(axis) for axis in range(len(order))]
