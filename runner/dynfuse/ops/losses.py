"""Losses"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Expr, Tensor, apply, cast, checked, index_value, select
from dynfuse.ir.index import Indices, as_index
from dynfuse.ir.nodes import Combiner
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.attributes import Integer
from dynfuse.ops.base import FLOATS, INTEGERS, DTypeClass, Operator, Result
from dynfuse.ops.formulas import Formulas, Value
from dynfuse.ops.reductions import Rows
from dynfuse.ops.rules import an_axis_of, held, require, require_shape
from dynfuse.ops.softmax import Softmax


class CrossEntropy(Operator):
    """For each row of `logits`' last axis, `-log(softmax(logits))` at the class that `labels` names.

    The result has the shape of `labels`. It is f32, or f64 for f64 logits. It is 0 where the label is
    `ignore`. Any other label outside the classes is an error, even a negative one.
    """

    name = "cross_entropy"
    operands = ("logits", "labels")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"labels": INTEGERS}

    ignore: Integer | None = None

    def infer(self, logits: Tensor, labels: Tensor) -> Result:
        require(logits.shape, "logits must have an axis for the classes, but is a scalar")
        require(logits.shape[-1], "logits must have at least one class")
        require_shape(labels, f"for logits of {list(logits.shape)}, labels", logits.shape[:-1])
        held(self.ignore or 0, labels.dtype, "ignore")
        return Result(logits.shape[:-1], logits.dtype.computed)

    def reference(self, logits: Array, labels: Array) -> Array:
        counts, classes = labels != self.ignore, logits.shape[-1]
        for label in labels[counts & ((labels < 0) | (labels >= classes))][:1]:
            require(False, f"label {label} is out of range for {classes} classes")
        chosen = np.where(counts, labels, 0).astype(np.intp)[..., None]
        return np.where(
            counts, -np.take_along_axis(Softmax(log=True).reference(logits), chosen, -1)[..., 0], 0
        )

    def lower(self, build: NodeBuilder, logits: Tensor, labels: Tensor) -> Tensor:
        rows, dtype = Rows(logits.shape, (len(labels.shape),)), logits.dtype.computed
        peak, _, total = Softmax().lower_weights(build, logits)

        def if_labelled(at: Indices) -> Expr:
            is_hit = apply(Primitive.EQ, index_value(at[-1], DType.I32), cast(labels.at(at[:-1]), DType.I32))
            return select(is_hit, logits.at(at), 0)

        # Unlike a gather, a sum needs no stored logits, so it can join the kernel that computes them.
        chosen = rows.reduce(build, Combiner.SUM, dtype, if_labelled)

        def loss(at: Indices) -> Expr:
            row, label = (*at, as_index(0)), cast(labels.at(at), DType.I64)
            value = apply(Primitive.LOG, total.at(row)) + (peak.at(row) - chosen.at(row))
            is_bad = (label < 0) | (label >= rows.length)
            if self.ignore is not None:
                counts = apply(Primitive.NE, labels.at(at), self.ignore)
                value, is_bad = select(counts, value, 0), counts & is_bad
            return checked(value, is_bad, f"a label is out of range for {an_axis_of(rows.length)}")

        return build.map(labels.shape, dtype, loss)

    def gradient(self, op: Formulas, g: Value, y: Value, logits: Value, labels: Value) -> Any:
        g = g if self.ignore is None else op.where(op.eq(labels, self.ignore), 0, g)
        column = (*labels.shape, 1)
        classes = op.arange(stop=logits.shape[-1], dtype=DType.I32)
        is_hit, weights = (
            op.eq(classes, labels.to(DType.I32).reshaped(column)),
            op.softmax(logits.to(y.dtype)),
        )
        return op.where(is_hit, weights - 1, weights) * g.reshaped(column)
