"""Graphs that grow with a count, each in a way that could make planning quadratic or worse."""

import numpy as np

from tests.support.graphs import Sketch


def _repeated(count, array, step):
    sketch = Sketch()
    first = latest = sketch.input(array)
    for turn in range(count):
        latest = step(sketch, latest, first, turn)
    return sketch, [latest]


def chain(count):
    def step(sketch, latest, first, turn):
        return sketch.op(("add", "bitwise_xor", "mul")[turn % 3], latest, (first, 5, 3)[turn % 3])

    return _repeated(count, np.arange(37, dtype=np.int32), step)


def views(count):
    return _repeated(count, np.ones((4, 6), np.float32), lambda sketch, x, *_: sketch.op("transpose", x))


def shuffles(count):
    """Views whose indices never simplify."""

    def step(sketch, x, _, turn):
        return sketch.op("transpose", sketch.op("reshape", x, shape=[(6, 10, 14)[turn % 3], -1]))

    return _repeated(count // 2, np.arange(210, dtype=np.int32), step)


def lookups(count):
    """Each index is the last gather's result."""
    table = np.roll(np.arange(37, dtype=np.int32), 5)
    return _repeated(count, table, lambda sketch, x, first, _: sketch.op("gather", first, x))


def stencils(count):
    def step(sketch, x, *_):
        padded = sketch.op("pad", x, pads=[[1, 1]])
        ends = [(2, None), (None, -2)]
        return sketch.op("add", *(sketch.op("slice", padded, starts=[a], ends=[b]) for a, b in ends))

    return _repeated(count // 4, np.arange(100, dtype=np.int32), step)


def layers(count):
    """Every layer also reads the first one's input."""

    def step(sketch, x, first, _):
        product = sketch.op("linear", x, sketch.constant(np.eye(8, dtype=np.float32)))
        return sketch.op("add", sketch.op("softmax", product), first)

    return _repeated(count // 3, np.ones((8, 8), np.float32), step)


def siblings(count):
    """Readers of one tensor that can't share a kernel."""
    sketch = Sketch()
    x = sketch.input(np.arange(count + 1, dtype=np.int32))
    return sketch, [sketch.op("slice", x, starts=[start], ends=[start + 2]) for start in range(count)]


def wide_sum(count):
    def step(sketch, x, _, turn):
        return sketch.op("add", x, np.full(19, turn, np.float32))

    return _repeated(count - 1, np.ones(19, np.float32), step)
