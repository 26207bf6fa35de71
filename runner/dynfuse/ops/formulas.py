"""What a gradient rule is written with: tensors that have arithmetic, and every operator as a function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from dynfuse.ir.dtypes import DType, Shape

if TYPE_CHECKING:
    from dynfuse.ops.base import Operator

Symbol = Callable[["Value", "Value | float"], "Value"]


def _symbols(name: str) -> tuple[Symbol, Symbol]:
    return lambda a, b: a.op.call(name, a, b), lambda b, a: b.op.call(name, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph, or a number that an operation has as an operand."""

    op: "Formulas" = field(repr=False)
    name: str
    shape: Shape
    dtype: DType
    #: None for a tensor.
    number: float | None = None
    #: Whether it is the gradient of a result that nothing uses.
    is_zero: bool = False

    __add__, __radd__ = _symbols("add")
    __sub__, __rsub__ = _symbols("sub")
    __mul__, __rmul__ = _symbols("mul")
    __truediv__, __rtruediv__ = _symbols("div")
    __pow__, __rpow__ = _symbols("pow")
    __lt__, __gt__ = _symbols("lt")
    __le__, __ge__ = _symbols("le")
    __and__, __rand__ = _symbols("logical_and")
    __or__, __ror__ = _symbols("logical_or")

    def __neg__(self) -> "Value":
        return self.op.call("neg", self)  # type: ignore[no-any-return]

    def to(self, dtype: DType) -> "Value":
        return self if dtype is self.dtype else self.op.cast(self, to=dtype)

    def reshaped(self, shape: Shape) -> "Value":
        return self if shape == self.shape else self.op.reshape(self, shape=shape)


#: One for each operand, or None where there is none. A lone one may stand by itself.
Gradients = Value | tuple[Value | None, ...] | None


class Formulas:
    """`op.sum(x, axis=0)` adds an operation, just as `sum(x, axis=0)` does in a spec.

    An operator with several results is called with `op.call`.
    """

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return partial(self.call, name)

    def call(self, name: str, /, *operands: Value | float | None, **attributes: Any) -> Any:
        """The result of the operator of this name, or a tuple of its results."""
        raise NotImplementedError

    def apply(self, operator: "Operator", *operands: Value | float | None) -> Any:
        """As `call`, for an operator that has its attributes already."""
        raise NotImplementedError

    def differentiate(self, function: Callable[..., Any], g: Any, *operands: Value | None) -> Gradients:
        """The gradients of `function(*operands)`, given `g` for its result or a tuple for its results."""
        raise NotImplementedError
