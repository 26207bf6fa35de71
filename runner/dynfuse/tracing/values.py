"""The tensors of a model while it is traced."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.sizes import Scalar, Size, Symbolic
from dynfuse.tracing.symbols import size_symbol

REFERENCE = re.compile(r"\{(\d+)\}")


@dataclass(eq=False)
class Value:
    """An input, a constant, or a result of a call."""

    #: Expressions refer to it as `{number}`, since its name is settled last.
    number: int
    shape: tuple[Size, ...]
    #: The model's own; any change of precision comes when the spec is written.
    dtype: DType
    #: A constant's elements: an array of objects if some of them are symbolic.
    content: Array | None = None
    call: "Call | None" = None
    name: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def reference(self) -> str:
        return f"{{{self.number}}}"

    def measured(self, axis: int) -> Symbolic:
        """A size that the spec reads off this tensor."""
        return size_symbol(f"{self.reference}.shape[{axis}]")

    @property
    def is_numeric(self) -> bool:
        """Whether it is a constant with no symbolic element."""
        return self.content is not None and self.content.dtype != object

    @property
    def scalar(self) -> Scalar | None:
        """The only element of a constant."""
        return self.content.item() if self.content is not None and self.content.size == 1 else None

    @property
    def uniform(self) -> Scalar | None:
        """The number that all its elements are, if it is a constant or a broadcast of one."""
        (source,) = self.operands("broadcast") or (self,)
        content = source.content
        is_uniform = (
            content is not None and source.is_numeric and content.size and content.min() == content.max()
        )
        return content.item(0) if content is not None and is_uniform else None

    def operands(self, operator: str) -> tuple["Value", ...]:
        """Those of the call that computes it, if that is one of `operator`; otherwise none."""
        return self.call.inputs if self.call and self.call.operator == operator else ()

    def needed(self) -> set["Value"]:
        """Itself, and all that it is computed from."""
        seen, pending = {self}, [self]
        while pending:
            call = pending.pop().call
            fresh = set(call.inputs if call else ()) - seen
            seen |= fresh
            pending += fresh
        return seen

    def inputs_behind(self) -> set[str]:
        """The model's inputs that it is computed from."""
        return {value.name for value in self.needed() if value.call is None and value.content is None}


@dataclass(eq=False)
class Call:
    operator: str
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    results: list[Value] = field(default_factory=list)
