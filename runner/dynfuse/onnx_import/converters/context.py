"""What a converter knows of its node."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx

from dynfuse.errors import SpecError
from dynfuse.ir.sizes import Size, UndecidedError, is_symbolic
from dynfuse.onnx_import.model_trace import ModelTrace
from dynfuse.onnx_import.tensors import read_tensor
from dynfuse.ops.rules import require
from dynfuse.spec import size_limits
from dynfuse.tracing.values import Value

Converter = Callable[..., Value | Sequence[Value | None] | None]
Converters = Mapping[str, Converter]


class UnknownError(SpecError):
    """A converter needs to know something that the values of these inputs decide."""

    def __init__(self, cause: str, inputs: Collection[str]) -> None:
        super().__init__(cause)
        self.inputs = inputs


@dataclass
class NodeContext:
    #: Of a loop or a recurrent layer, which are unrolled.
    MOST_STEPS: ClassVar[int] = 10_000

    trace: ModelTrace
    proto: onnx.NodeProto
    schema: onnx.defs.OpSchema
    #: For each output.
    is_used: Sequence[bool]
    model_path: Path | None

    def __post_init__(self) -> None:
        self.call = self.trace.call
        self.operator = self.proto.op_type
        #: The opset in which the operator got the meaning that it has here.
        self.version = self.schema.since_version
        defaults = (each.default_value for each in self.schema.attributes.values() if each.default_value.type)
        self.attributes = {attribute.name: attribute for attribute in (*defaults, *self.proto.attribute)}

    def __getitem__(self, name: str) -> Any:
        """An attribute, or its default; None if this version has neither."""
        if name not in self.attributes:
            return None
        value = onnx.helper.get_attribute_value(self.attributes[name])
        if isinstance(value, onnx.TensorProto):
            return self.trace.stored(read_tensor(value, self.model_path), value.data_type)
        if isinstance(value, float):
            # The shortest spelling of its 32 bits.
            return float(str(np.float32(value)))
        return value.decode() if isinstance(value, bytes) else value

    def sizes(self, value: Value | None, role: str) -> Any:
        """The elements of an input that a shape depends on, as a list. They may be symbolic."""
        if value is None:
            return None
        if value.content is None:
            inputs = value.inputs_behind()
            source = (
                f"the data of {', '.join(map(repr, sorted(inputs)))}" if inputs else "a large computation"
            )
            raise UnknownError(f"{role} must be known before it runs, but comes from {source}", inputs)
        return value.content.ravel().tolist()

    def numbers(self, value: Value | None, role: str) -> Any:
        """As `sizes`, where a symbolic number will not do."""
        return self.fixed(self.sizes(value, role), role)

    def number(self, value: Value | None, role: str) -> Any:
        return self.fixed(self.size(value, role), role)

    def size(self, value: Value | None, role: str) -> Any:
        """As `sizes`, for an input of one element."""
        sizes = [None] if value is None else self.sizes(value, role)
        require(len(sizes) == 1, f"{role} must be one number, not {len(sizes)}")
        return sizes[0]

    def fixed(self, item: Any, role: str) -> Any:
        if is_symbolic(item):
            raise UndecidedError(role)
        return item

    def require_unrolled(self, steps: int) -> None:
        require(steps <= self.MOST_STEPS, f"it takes over {self.MOST_STEPS:,} steps, too many to unroll")
        require(
            len(self.trace.values) <= 10 * size_limits.OPERATIONS, "unrolled, it makes the model too large"
        )

    def axes(self, given: Value | None, rank: int) -> list[int] | None:
        """From the front. They were an attribute before they became an input."""
        axes = self["axes"] if given is None else self.numbers(given, "its axes")
        return None if axes is None else [self.axis(rank, axis) for axis in axes]

    def axis(self, rank: int, axis: int | None = None) -> int:
        """From the front; by default, the attribute."""
        axis = self["axis"] if axis is None else axis
        require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        return axis % rank


def from_the_start(node: NodeContext, indices: Value, count: Size) -> Value:
    """For a gather that must not count from the end: a negative index is sent out of range, as an error."""
    return node.call("where", node.call("lt", indices, 0), count, indices)


def plus(node: NodeContext, total: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        total = node.call("add", total, term)
    return total
