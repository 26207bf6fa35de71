"""What an operator's lowering writes its nodes with."""

import itertools
import math
from collections.abc import Callable, Container, Hashable
from typing import Any, TypeVar

from dynfuse.ir.anchors import (
    Contraction,
    NamedAxes,
    Scan,
    Sort,
    Window,
)
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Expr, Tensor, cast, constant
from dynfuse.ir.index import Index, Indices
from dynfuse.ir.nodes import Combination, Combiner, Map, Node, Reduce, SideResult, axes

ReductionBody = Callable[[Indices, Indices], Expr]
OperandBody = Callable[[Index, Index, Index], Expr]
T = TypeVar("T")


class NodeBuilder:
    """Collects the nodes of one operator. A body is never called for an empty range of indices."""

    def __init__(
        self,
        result: str,
        taken: Container[str],
        has_tensor_cores: bool,
        shared: dict[Hashable, Any] | None = None,
    ) -> None:
        """The nodes' tensors are named after the operator's `result`, with no name that is `taken`."""
        self.nodes: list[Node] = []
        self.has_tensor_cores = has_tensor_cores
        #: Tensors that the lowering wants in memory, because reading them in place would be slow.
        self.materialized: set[Tensor] = set()
        #: The value of each operand that is a literal number.
        self.numbers: dict[Tensor, float] = {}
        self._result, self._shared = result, {} if shared is None else shared
        self._names = (name for count in itertools.count(1) if (name := f"{result}#{count}") not in taken)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave to an earlier operator with the same key, such as work on the same indices."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def map(self, shape: Shape, dtype: DType, body: Callable[[Indices], Expr]) -> Tensor:
        output = self.tensor(shape, dtype)
        value = body(axes(shape)) if output.size else constant(0, dtype)
        assert value.dtype is dtype.computed, f"a {value.dtype} body for a {dtype} tensor"
        return self.add(Map(output, value))

    def fill(self, shape: Shape, dtype: DType, value: float) -> Tensor:
        return self.map(shape, dtype, lambda _: constant(value, dtype))

    def reduce(
        self,
        combiner: Combiner,
        shape: Shape,
        extents: Shape,
        dtype: DType,
        body: ReductionBody,
        kind: type[Combination] = Reduce,
    ) -> Tensor:
        """Combine `body(indices, reduced indices)` over `extents`, for each element of `shape`."""
        reduced = axes(extents, "r")
        if not math.prod(shape) * math.prod(extents):
            return self.map(shape, dtype, lambda _: combiner.identity(dtype))
        if math.prod(extents) == 1:
            return self.map(shape, dtype, lambda indices: body(indices, reduced))
        value = body(axes(shape), reduced)
        assert value.dtype is dtype.computed, f"a {value.dtype} body for a {dtype} tensor"
        return self.add(kind(self.tensor(shape, dtype), value, tuple(extents), combiner))

    def window(
        self, combiner: Combiner, shape: Shape, extents: Shape, dtype: DType, body: ReductionBody
    ) -> Tensor:
        """As `reduce`, for a sliding window. A sum of `a * b` is accumulated with fused multiply-adds."""
        return self.reduce(combiner, shape, extents, dtype, body, Window)

    def scan(self, combiner: Combiner, x: Tensor, axis: int, is_exclusive: bool, is_reversed: bool) -> Tensor:
        """The running totals of `x` along `axis`."""
        if not x.size or x.shape[axis] == 1:
            return self.map(
                x.shape, x.dtype, (lambda _: combiner.identity(x.dtype)) if is_exclusive else x.at
            )
        output = self.tensor(x.shape, x.dtype)
        return self.add(Scan(output, x.at(axes(x.shape)), axis, combiner, is_exclusive, is_reversed))

    def sort(
        self, shape: Shape, axis: int, kept: int, key: Expr, key_bits: int, tag: Expr, tag_bits: int
    ) -> Tensor:
        """Along `axis`, the `kept` least of `key << tag_bits | tag`; for a key of 64 bits, only their tags.

        Both are unsigned expressions over `axes(shape)`, and tags ascend along the axis. No size may be 0.
        """
        dtype = DType.U32 if key_bits + tag_bits <= 32 else DType.U64
        key, tag = cast(key, dtype), cast(tag, dtype)
        output = self.tensor((*shape[:axis], kept, *shape[axis + 1 :]), dtype)
        if key_bits == 64:
            return self.add(Sort(output, tag, key, axis, shape[axis], 128, 64))
        entry = key * (1 << tag_bits) | tag
        return self.add(
            Sort(output, entry, constant(0, dtype), axis, shape[axis], key_bits + tag_bits, tag_bits)
        )

    def contract(
        self,
        shape: tuple[int, int, int],
        k: int,
        dtype: DType,
        a: OperandBody,
        b: OperandBody,
        needed_rows: Expr | None = None,
        /,
        **axes_of: NamedAxes,
    ) -> Tensor:
        """Sums of `a(batch, m, k) * b(batch, n, k)`, shaped (batches, M, N).

        `dtype` is the operands'. The result has the type of the sums, so a map must follow to round it.
        """
        if not math.prod(shape) * k:
            return self.fill(shape, dtype.computed, 0)
        (batch, m, n), (summed,) = axes(shape), axes((k,), "r")
        output = self.tensor(shape, dtype.computed)
        left, right = a(batch, m, summed), b(batch, n, summed)
        return self.add(Contraction(output, left, right, k, dtype, needed_rows, **axes_of))

    def side_result(self, anchor: Tensor, name: str, shape: Shape, dtype: DType) -> Tensor:
        """A further result of the anchor whose output is `anchor`."""
        return self.add(SideResult(self.tensor(shape, dtype), anchor.at([0] * len(anchor.shape)), name))

    def tensor(self, shape: Shape, dtype: DType) -> Tensor:
        """The output for a node that is yet to be added."""
        return Tensor(next(self._names), tuple(shape), dtype, made_for=self._result)

    def add(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return node.output
