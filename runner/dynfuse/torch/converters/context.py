"""What a converter knows of its node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from dynfuse.ir.bounded import Bounded, require_values
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Scalar
from dynfuse.torch.tensors import FLOAT8_FORMATS, read_dtype
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value

#: By an ATen operator's name, with its overload if the others differ, or by a function that stands for one.
#: Each takes a `NodeContext` and then the node's arguments. Its results are cast to the dtypes that PyTorch
#: expects; an unused one may be None.
Converters = Mapping[Any, Callable[..., Any]]
Operand = Value | Scalar


@dataclass
class NodeContext:
    trace: Trace
    node: fx.Node
    #: Of the nodes before it.
    values: Mapping[fx.Node, Any]

    def __post_init__(self) -> None:
        self.call = self.trace.call
        self.cast = self.trace.cast
        self.reshape = self.trace.reshape
        self.transpose = self.trace.transpose

    @property
    def result(self) -> torch.Tensor:
        """Its first, as PyTorch traced it."""
        result = self.node.meta["val"]
        return result if isinstance(result, torch.Tensor) else result[0]

    @property
    def dtype(self) -> DType:
        return read_dtype(self.result.dtype)

    def example(self, position: int) -> Any:
        """An argument as PyTorch traced it: a tensor with no data, or a number."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, fx.Node) else argument

    def is_used(self, result: int) -> bool:
        return any(user.args[1] == result and user.users for user in self.node.users)

    def operand(self, x: Operand, dtype: DType) -> Value:
        """A number keeps f32's precision beside f16 and bf16, as it does in PyTorch's arithmetic."""
        if isinstance(x, Value):
            return self.cast(x, dtype)
        return self.trace.numbers(_held(x, dtype.computed), dtype)

    def element(self, x: Operand, dtype: DType) -> Value:
        """A number is rounded to `dtype`, as one that is stored or compared is."""
        if not isinstance(x, Value) and dtype is DType.U8 and self.result.dtype in FLOAT8_FORMATS:
            require_values(x)
            x = torch.tensor(x, device="cpu").to(self.result.dtype).view(torch.uint8).item()
        if isinstance(x, Bounded) and dtype.is_half:
            return self.cast(self.operand(x, DType.F32), dtype)
        return self.operand(x if isinstance(x, Value) else _held(x, dtype), dtype)

    def full(self, shape: Sequence[Any], number: Scalar, dtype: DType) -> Value:
        return self.trace.broadcast(self.element(number, dtype), shape)

    def integers(self, numbers: Any) -> Value:
        return self.trace.constant(np.array(numbers, np.int64), DType.I64)

    def widened(self, x: Value) -> Value:
        """For a computation of several steps, which f16 and bf16 would overflow or round."""
        return self.cast(x, x.dtype.computed)

    def with_an_axis(self, x: Value) -> Value:
        """PyTorch lets a scalar have the axis 0."""
        return x if x.rank else self.reshape(x, [1])


def _held(number: Any, dtype: DType) -> Any:
    """Integers wrap. The spec rounds a run-time size."""
    if isinstance(number, Bounded):
        if dtype.is_float or (
            dtype.is_integer and number.is_whole and dtype.lowest <= number <= dtype.highest
        ):
            return number
        require_values(number)
    with np.errstate(over="ignore"):
        return np.array(number).astype(dtype.numpy).item()
