"""The operators' cases, with a run-time size in place of one extent, attribute or number at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dynfuse.ir.bounded import Substitution, run_time_size
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import map_sizes
from dynfuse.ops import as_tuple
from tests.support.operator_cases import Case

#: At the lower end, each case is as it was. Sizes only grow from there, so its indices stay in range.
BOUNDS = 2, 21
SIZE = run_time_size("n", *BOUNDS)


@dataclass(frozen=True)
class SizedArray:
    array: np.ndarray
    shape: tuple


@dataclass(frozen=True)
class SizedCase:
    case: Case
    #: An attribute's name, "shape of operands" or "number".
    varied: str

    def add_to(self, sketch):
        """Gives the names of its results, and its inputs by name."""
        operands, inputs = [], {}
        for each in self.case.inputs:
            if isinstance(each, SizedArray):
                name = f"given{len(sketch.builder.tensors)}"
                sketch.builder.add_input(Tensor(name, each.shape, DType(each.array.dtype.name)))
                inputs[name], each = each, name
            operands.append(each)
        results = sketch.op(self.case.operator, *operands, results=self.case.results, **self.case.attributes)
        return as_tuple(results), inputs

    def at(self, value):
        """The plain case. Its data repeat to fill their shapes."""
        real = Substitution({"n": value})
        inputs = tuple(
            np.resize(each.array, map_sizes(real, each.shape)) if isinstance(each, SizedArray) else real(each)
            for each in self.case.inputs
        )
        return replace(self.case, inputs=inputs, attributes=map_sizes(real, self.case.attributes))


def _grown(number):
    growth = SIZE - BOUNDS[0]
    return number + growth * (-1 if number < 0 else 1) if isinstance(number, int) else number * SIZE / 2


def _variants(item):
    """With each of its numbers in turn as a run-time size."""
    if isinstance(item, list):
        for position, each in enumerate(item):
            yield from ([*item[:position], variant, *item[position + 1 :]] for variant in _variants(each))
    elif type(item) in (int, float) and abs(item) < 2**31:
        yield _grown(item)


def sized_cases(case) -> Iterator[SizedCase]:
    def with_extent(varied):
        return tuple(
            SizedArray(x, tuple(_grown(extent) if extent == varied else extent for extent in x.shape))
            if isinstance(x, np.ndarray)
            else x
            for x in case.inputs
        )

    for extent in sorted({extent for x in case.inputs for extent in np.shape(x)} - {0}):
        yield SizedCase(replace(case, inputs=with_extent(extent)), "shape of operands")
    case = replace(case, inputs=with_extent(None))
    for inputs in _variants(list(case.inputs)):
        yield SizedCase(replace(case, inputs=tuple(inputs)), "number")
    for name, value in case.attributes.items():
        for variant in _variants(value):
            yield SizedCase(replace(case, attributes={**case.attributes, name: variant}), name)
