"""What every operator defines: its attributes, shape rule, NumPy reference, lowering and gradient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from dynfuse.ir.bounded import highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor
from dynfuse.ir.index import Indices
from dynfuse.ir.sizes import is_symbolic, map_sizes
from dynfuse.ops.formulas import Formulas, Gradients

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """What a shape rule says of one output."""

    shape: Shape
    dtype: DType


class DTypeClass(NamedTuple):
    description: str
    members: frozenset[DType]


ANY_DTYPE = DTypeClass("any dtype", frozenset(DType))
FLOATS = DTypeClass("floats", frozenset(dtype for dtype in DType if dtype.is_float))
INTEGERS = DTypeClass("integers", frozenset(dtype for dtype in DType if dtype.is_integer))
BOOL = DTypeClass("bool", frozenset([DType.BOOL]))
NUMBERS = DTypeClass("floats or integers", FLOATS.members | INTEGERS.members)
BITS = DTypeClass("integers or bool", INTEGERS.members | BOOL.members)


class Operator(BaseModel):
    """An operator with its attributes, which are the model's fields. Its docstring is its manual entry.

    `infer`, `reference` and `lower` take one argument per operand given, and return one value per output.
    An optional operand that was skipped, so that a later one could be given, arrives as None.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: ClassVar[str]
    #: "bias?" is optional, and a final "..." repeats the operand before it.
    operands: ClassVar[tuple[str, ...]] = ("x",)
    #: The operands share one dtype, which is one of these.
    accepts: ClassVar[DTypeClass] = ANY_DTYPE
    #: But for these, such as conditions and indices, whose dtypes are their own.
    independent: ClassVar[Mapping[str, DTypeClass]] = {}
    #: Whether its operands must be known in the prepare stage.
    needs_constants: ClassVar[bool] = False
    #: Whether it only chooses or rearranges its operands' elements, and so does the same in every dtype.
    only_moves: ClassVar[bool] = False
    #: What to do about a dtype that is not accepted.
    dtype_hint: ClassVar[str] = "convert it with cast"

    def infer(self, *inputs: Any, **unused: Any) -> Result | tuple[Result, ...]:
        """The shape rule, on tensors whose count and dtypes were checked. Raises `SpecError`."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **unused: Any) -> Array | tuple[Array, ...]:
        """The result in NumPy, leaving the inputs unchanged. Floats arrive as f64; the caller rounds."""
        raise NotImplementedError

    def lower(self, build: NodeBuilder, *inputs: Any, **unused: Any) -> Tensor | tuple[Tensor, ...]:
        """The nodes. Each result is a node of its own, of the inferred shape and dtype."""
        raise NotImplementedError

    def gradient(self, op: Formulas, g: Any, y: Any, /, *inputs: Any, **unused: Any) -> Gradients:
        """Each operand's gradient, given `g`, that of the result `y`. Several results come as tuples.

        The caller sums a gradient over broadcast axes, or broadcasts it, and casts it to its operand's dtype.
        """
        raise NotImplementedError(f"{self.name} has no gradient")

    def dtype_of_numbers(self, numbers: Sequence[float]) -> DType:
        """The dtype of operands that are all numbers, with no tensor to take one from."""
        return default_dtype(numbers, self.accepts)

    def seeded(self, seed: int, operation: str) -> Self:
        """The operator as a spec with this seed uses it, in the operation of this name."""
        return self

    def with_sizes(self, change: Callable[[int], int]) -> Self:
        """With `change` applied to the run-time sizes among its attributes."""
        sized = {name: map_sizes(change, value) for name, value in vars(self).items() if is_symbolic(value)}
        return self.model_copy(update=sized) if sized else self

    @classmethod
    def of(cls, **attributes: Any) -> Self:
        """As the constructor, for attributes that may have run-time sizes. Their lists must be tuples."""
        sized = {name: value for name, value in attributes.items() if is_symbolic(value)}
        return cls(**map_sizes(highest, attributes)).model_copy(update=sized)

    @classmethod
    def keywords(cls) -> list[str]:
        """The operands that may be given by name, in order."""
        return [] if "..." in cls.operands else [operand.rstrip("?") for operand in cls.operands]

    @classmethod
    def signature(cls) -> str:
        return f"{cls.name}({', '.join(cls.operands)})"

    @classmethod
    def operand_names(cls, count: int) -> list[str] | None:
        """The name of each of `count` operands; None if the operator cannot take that many."""
        names = [operand.rstrip("?") for operand in cls.operands if operand != "..."]
        required = sum(operand in names for operand in cls.operands)
        if "..." in cls.operands:
            names += names[-1:] * count
        return names[:count] if required <= count <= len(names) else None


class SingleMap(Operator):
    """An operator that lowers to one map. It defines `element_at` in place of `lower`."""

    def element_at(self, at: Indices, *inputs: Any, **unused: Any) -> Expr:
        raise NotImplementedError

    def lower(self, build: NodeBuilder, *inputs: Any, **unused: Any) -> Tensor:
        (result,) = as_tuple(self.infer(*inputs))
        return build.map(result.shape, result.dtype, lambda at: self.element_at(at, *inputs))


class Overwriting(Operator):
    """An operator whose result is its first operand, with a part replaced from its operand `values`."""

    def lower_writes(self, build: NodeBuilder, *inputs: Any, **unused: Any) -> Tensor:
        """For a result in the first operand's own memory: a map of `Put`s, which write only that part."""
        raise NotImplementedError


def default_dtype(numbers: Sequence[float], allowed: DTypeClass) -> DType:
    flags = [DType.BOOL] if all(isinstance(number, bool) for number in numbers) else []
    return next(dtype for dtype in (*flags, DType.F32, DType.I64, DType.BOOL) if dtype in allowed.members)


def as_tuple(results: T | tuple[T, ...]) -> tuple[T, ...]:
    """The results of `infer`, `reference` or `lower`, whether one or several."""
    return results if isinstance(results, tuple) else (results,)
