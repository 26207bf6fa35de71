"""Einstein summation"""

import math
import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor
from dynfuse.ir.index import Index, Indices, flatten, unflatten
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.sizes import agree, equal
from dynfuse.ops.base import NUMBERS, Operator, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.rules import broadcast_size, broadcasts_to, replaced, require

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")
#: The labels of the axes that `...` stands for, aligned at the right.
_ELLIPSIS = "01234567"


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result."""
    text = "".join(equation.split())
    require(_EQUATION.fullmatch(text), f"cannot read the equation {equation!r}; write it as 'ij,jk->ik'")
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    require(len(terms) == len(ranks), f"the equation has {len(terms)} terms, for {len(ranks)} inputs")
    inputs, widest = [], ""
    for term, rank in zip(terms, ranks, strict=True):
        spanned = _ELLIPSIS[len(_ELLIPSIS) - (rank - len(term) + 3) :] if "..." in term else ""
        inputs.append(term.replace("...", spanned))
        require(len(inputs[-1]) == rank, f"the term '{term}' does not fit an input of rank {rank}")
        widest = max(widest, spanned, key=len)
    counts = Counter(label for label in left if label.isalpha())
    if not arrow:
        return inputs, widest + "".join(sorted(label for label in counts if counts[label] == 1))
    output = right.replace("...", widest)
    require("..." in right or not widest, "the result needs '...' too")
    is_sound = len(set(output)) == len(output) and set(output) <= {*counts, *widest}
    require(is_sound, f"each label of the result '{right}' must come once, and be in an input")
    return inputs, output


class _Factor(NamedTuple):
    labels: str
    element: Callable[[Mapping[str, Index]], Expr]


class Einsum(Operator):
    """As `numpy.einsum`, with the `equation` in quotes. Operands are multiplied from left to right."""

    name = "einsum"
    operands = ("x", "...")
    accepts = NUMBERS

    equation: str

    def _parsed(self, tensors: Sequence[Tensor | Value]) -> tuple[list[str], str, dict[str, int]]:
        inputs, output = parse_equation(self.equation, [len(tensor.shape) for tensor in tensors])
        sizes: dict[str, int] = {}
        for labels, tensor in zip(inputs, tensors, strict=True):
            for label, extent in zip(labels, tensor.shape, strict=True):
                known = sizes.get(label, 1)
                sizes[label] = size = broadcast_size(known, extent)
                fits = agree(extent, tensor.shape[labels.index(label)]) and broadcasts_to(
                    (known, extent), (size, size)
                )
                shown = label if label.isalpha() else "..."
                require(fits, f"the label '{shown}' has both the sizes {known} and {extent}")
        return inputs, output, sizes

    def infer(self, *tensors: Tensor) -> Result:
        _, output, sizes = self._parsed(tensors)
        return Result(tuple(sizes[label] for label in output), tensors[0].dtype)

    def reference(self, *arrays: Array) -> Array:
        return np.asarray(np.einsum("".join(self.equation.split()), *arrays))

    def lower(self, build: NodeBuilder, *tensors: Tensor) -> Tensor:
        inputs, output, sizes = self._parsed(tensors)
        algebra = _Algebra(build, sizes, tensors[0].dtype)
        first, *others = map(algebra.factor, tensors, inputs)
        for position, factor in enumerate(others, 2):
            first = algebra.product(first, factor, output + "".join(inputs[position:]))
        element = algebra.summed(first, output).element
        return build.map(algebra.shape(output), algebra.dtype, lambda at: element(_named(output, at)))

    def gradient(self, op: Formulas, g: Value, y: Value, *operands: Value) -> tuple[Value, ...]:
        """An operand's gradient is the einsum of `g` with all the others."""
        inputs, output, sizes = self._parsed(operands)
        unused = (letter for letter in string.ascii_letters if letter not in sizes)
        spelt = str.maketrans({label: next(unused) for label in sizes if label in _ELLIPSIS})

        def gradient_of(position: int) -> Value:
            labels, shape = inputs[position], operands[position].shape
            factors = [
                (output, g),
                *(pair for at, pair in enumerate(zip(inputs, operands, strict=True)) if at != position),
            ]
            long = "".join(label for label, extent in zip(labels, shape, strict=True) if not equal(extent, 1))
            kept = _among("".join(dict.fromkeys(long)), "".join(term for term, _ in factors))
            # With its last axis in the second factor, a product is stored in the order that it is computed.
            if len(factors) == 2 and kept[-1:] not in factors[1][0]:
                factors.reverse()
            equation = f"{','.join(term for term, _ in factors)}->{kept}".translate(spelt)
            total: Value = op.einsum(*(value for _, value in factors), equation=equation)
            return _spread(op, total, kept, labels, shape)

        return tuple(map(gradient_of, range(len(operands))))


def _spread(op: Formulas, total: Value, kept: str, labels: str, shape: Shape) -> Value:
    """`total`, with an axis for each of `labels`. Where one repeats, only the diagonal is not zero."""

    def along(axis: int) -> Any:
        return op.arange(stop=shape[axis]).reshaped(replaced((1,) * len(shape), axis, shape[axis]))

    sizes, firsts = dict(zip(kept, total.shape, strict=True)), [labels.index(label) for label in labels]
    total = total.reshaped(
        tuple(sizes.get(labels[at], 1) if at == first else 1 for at, first in enumerate(firsts))
    )
    for axis, first in enumerate(firsts):
        total = total if axis == first else op.where(op.eq(along(axis), along(first)), total, 0)
    return total


def _named(labels: str, indices: Indices) -> dict[str, Index]:
    return dict(zip(labels, indices, strict=True))


def _among(labels: str, others: str, is_in: bool = True) -> str:
    return "".join(label for label in labels if (label in others) == is_in)


class _Algebra:
    def __init__(self, build: NodeBuilder, sizes: Mapping[str, int], dtype: DType) -> None:
        self._build, self._sizes, self.dtype = build, sizes, dtype

    def shape(self, labels: str) -> Shape:
        return tuple(self._sizes[label] for label in labels)

    def factor(self, tensor: Tensor, labels: str) -> _Factor:
        distinct = "".join(dict.fromkeys(labels))
        return _Factor(distinct, lambda at: tensor.broadcast_at([at[label] for label in labels]))

    def summed(self, factor: _Factor, needed: str) -> _Factor:
        """Over the labels that are not `needed`."""
        kept, dropped = _among(factor.labels, needed), _among(factor.labels, needed, False)
        if not dropped:
            return factor
        total = self._build.reduce(
            Combiner.SUM,
            self.shape(kept),
            self.shape(dropped),
            self.dtype.computed,
            lambda at, inner: factor.element(_named(kept + dropped, at + inner)),
        )
        return self.factor(total, kept)

    def product(self, a: _Factor, b: _Factor, needed: str) -> _Factor:
        a, b = self.summed(a, needed + b.labels), self.summed(b, needed + a.labels)
        shared = _among(a.labels, b.labels)
        batch, inner = _among(shared, needed), _among(shared, needed, False)
        rows, columns = _among(a.labels, shared, False), _among(b.labels, shared, False)
        if not inner:
            return _Factor(batch + rows + columns, lambda at: a.element(at) * b.element(at))

        def operand(factor: _Factor, free: str) -> Callable[..., Expr]:
            def element(*offsets: Index) -> Expr:
                digits = map(unflatten, offsets, map(self.shape, (batch, free, inner)))
                return factor.element(_named(batch + free + inner, sum(digits, ())))

            return element

        parts = (batch, rows, columns)
        matrices, m, n, k = (math.prod(self.shape(part)) for part in (*parts, inner))
        sums = self._build.contract((matrices, m, n), k, self.dtype, operand(a, rows), operand(b, columns))
        return _Factor(
            "".join(parts),
            lambda at: sums.at([flatten([at[label] for label in part], self.shape(part)) for part in parts]),
        )
