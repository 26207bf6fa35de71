"""Reads the facts of a PyTorch tensor that has been traced, without fixing its symbolic sizes."""

import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import fx

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType, Shape

#: As `quantize` names them. dynfuse holds their bits in a u8.
FLOAT8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_DTYPES = {getattr(torch, dtype.numpy.name): dtype for dtype in DType} | dict.fromkeys(
    FLOAT8_FORMATS, DType.U8
)
#: For a number that comes from data, and so had no value in the traced call.
_ARBITRARY = 2


def read_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise SpecError(f"dynfuse has no dtype for {dtype}")
    return _DTYPES[dtype]


def hint(number: Any) -> Any:
    """What a symbolic number was in the traced call."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    node = number.node
    if node.hint is not None or not isinstance(number, torch.SymInt):
        return node.pytype(_ARBITRARY) if node.hint is None else node.hint
    # By symbol, so that a stride still is the product of the sizes inside it.
    known = node.shape_env.backed_var_to_val
    return int(node.expr.subs({each: known.get(each, _ARBITRARY) for each in node.expr.free_symbols}))


def hinted_shape(tensor: torch.Tensor) -> Shape:
    return tuple(map(hint, tensor.shape))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, the outermost first. Those of size 1, whose strides mean nothing, stay where they are."""
    places = [axis for axis, size in enumerate(hinted_shape(tensor)) if size > 1]
    moved = dict(zip(places, sorted(places, key=lambda axis: -hint(tensor.stride(axis))), strict=True))
    return [moved.get(axis, axis) for axis in range(tensor.dim())]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous in its memory order."""
    shape, inner = hinted_shape(tensor), 1
    for axis in reversed(memory_order(tensor)):
        if shape[axis] > 1 and hint(tensor.stride(axis)) != inner:
            return 0 in shape
        inner *= shape[axis]
    return True


def per_axis(numbers: int | Sequence[int], axes: int) -> list[int]:
    """One number stands for all."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * axes if len(listed) == 1 else listed


def aten_names(names: str) -> set[str]:
    """As `operator_name` gives them. A name with a dot has its own namespace."""
    return {name if "." in name else f"aten.{name}" for name in names.split()}


def operator_name(node: fx.Node) -> str:
    """Without its overload. An operator with side effects is an argument of a wrapper."""
    inner = next((each for each in node.args if isinstance(each, torch._ops.OpOverload)), node.target)
    return inner.__name__ if isinstance(inner, FunctionType) else str(getattr(inner, "overloadpacket", inner))


def overwritten_input(node: fx.Node) -> fx.Node | None:
    """AOTAutograd ends a graph with a copy into each input that it changes."""
    target: Any = node.args[0] if node.target is torch.ops.aten.copy_.default else None
    return target if target and target.op == "placeholder" else None


def is_view(node: fx.Node) -> bool:
    """Whether its result shares the memory of its first argument."""
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(getattr(source, "target", None), "is_view", False))
