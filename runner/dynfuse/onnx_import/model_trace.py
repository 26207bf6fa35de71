"""A trace, with what ONNX knows of its tensors and a spec does not."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import ArrayLike

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.onnx_import.element_types import NARROW, read_dtype
from dynfuse.ops.rules import replaced
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.tracing.formulas import unused
from dynfuse.tracing.trace import Trace
from dynfuse.tracing.values import Value


@dataclass(eq=False)
class TensorSequence(Value):
    """Its length is known, so it exists only while the model is imported."""

    items: Sequence[Value] = ()


class ModelTrace(Trace):
    def __init__(self, names: Collection[str]) -> None:
        """`names` are those of the model's tensors."""
        super().__init__()
        #: The element type of each tensor that only holds the numbers of a narrow one.
        self.narrow: dict[Value, int] = {}
        #: For a product of integers, its equal in floats. Unlike a cast, it needn't round to the precision.
        self.in_floats: dict[Value, Value] = {}
        self.random_counter: Value | None = None
        self.materialized: set[Value] = set()
        self._counter_name = unused("random_counter", names)
        self._step_prefix = unused("step_", {name.rstrip("0123456789") for name in names})
        self._stacks: dict[Value, Sequence[Value]] = {}
        self._derived: dict[tuple[Value, Hashable], Value] = {}

    def element_type(self, value: Value) -> int:
        return self.narrow.get(value) or onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy)

    def typed(self, value: Value, element_type: int) -> Value:
        if element_type in NARROW:
            self.narrow[value] = element_type
        return value

    def stored(self, content: Array, element_type: int) -> Value:
        """A constant of the model."""
        dtype = read_dtype(element_type)
        return self.typed(self.constant(content.astype(dtype.numpy, copy=False), dtype), element_type)

    def array(self, content: Array, dtype: DType) -> Value:
        """A table that a converter computed."""
        return self.constant(np.asarray(content, dtype.numpy), dtype)

    def derived(self, source: Value, recipe: Hashable, change: Callable[[Array], ArrayLike]) -> Value:
        """A constant in another form, under the name of its `source`. It is made once for each recipe."""
        if source.content is None or not source.is_numeric:
            raise SpecError(f"'{source.name}' must be a constant")
        if (source, recipe) not in self._derived:
            content = np.asarray(change(source.content))
            self._derived[source, recipe] = self.constant(content, dtype_of(content.dtype))
            self._derived[source, recipe].name = source.name
        return self._derived[source, recipe]

    def between_steps(self, x: Value) -> Value:
        """What a step of an unrolled loop leaves. Nothing fuses across it, so steps share their kernels."""
        if x.call is None or x in self.materialized:
            return x
        kept = self.call("identity", x)
        kept.name = f"{self._step_prefix}{len(self.materialized)}"
        self.materialized.add(kept)
        return self.typed(kept, self.element_type(x))

    def counter(self) -> Value:
        """The input that chooses the random numbers. Only a model that draws some has it."""
        self.random_counter = self.random_counter or self.input(self._counter_name, [], DType.I64)
        return self.random_counter

    def item(self, x: Value, axis: int, index: int) -> Value:
        """`x` at one index of an axis, and without that axis."""
        if axis == 0 and x in self._stacks:
            return self._stacks[x][index]
        row = self.cut(x, axis, index, index + 1 or None)
        return self.reshape(row, replaced(x.shape, axis % x.rank))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        """Along a new axis, counted from the front."""
        rows = [self.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
        stacked = self.join(rows, axis)
        if axis == 0:
            self._stacks[stacked] = parts
        return stacked
