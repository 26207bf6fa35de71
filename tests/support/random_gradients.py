"""Random graphs that take gradients, to first or second order, and their check against PyTorch's autograd."""

import numpy as np

import dynfuse
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import map_sizes
from dynfuse.ops import OPERATORS, as_tuple
from tests.support import random_moves
from tests.support.random_graphs import RandomGraph
from tests.support.random_moves import convolve, move, need, pool, resize
from tests.support.random_sizes import SizedGraph

_DTYPES = [*[DType.F32] * 6, DType.F16, DType.F16, DType.BF16, DType.F64]

#: A decoder's moves add many operators at once, and would crowd out the rest.
MOVES = {
    each: weight * (3 if each in random_moves.MOVES else 1) for each, weight in RandomGraph.moves.items()
}


@move(60, MOVES)
def activate(draw, x):
    draw.op(draw.pick(["relu", "relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid", "abs"]), x)


@move(60, MOVES)
def on_images(draw, x):
    shape = [
        draw.pick([1, 2, 3]),
        *(draw.or_sized(draw.pick([4, 7, 8, 16])) for _ in "hw"),
        draw.pick([3, 8, 16]),
    ]
    draw.pick([convolve, convolve, pool, resize])(draw, draw.fresh(shape, draw.pick(_DTYPES)))


def differentiate(draw, x):
    """A loss of `x`, and maybe of another tensor, for a few of the tensors that it depends on."""
    need(draw.dtype(x).is_float)
    loss = _loss(draw, x)
    other = draw.pick(name for name in draw.values if draw.dtype(name).computed is draw.dtype(loss))
    if draw.chance(0.3):
        loss = draw.op("add", loss, _loss(draw, other))
    sources = [name for name in draw.behind(x) if draw.dtype(name).is_float]
    given = [name for name in sources if name in draw.arrays]
    need(given)
    xs = [name for name in given if draw.chance(0.7)] or [draw.pick(given)]
    # At second order, the gradient for a result would depend on whether its rule reads it or its operands.
    xs += [draw.pick(sources)] if draw.chance(0.3) and not draw.gradients else []
    draw.gradients.append(as_tuple(draw.op("grad", loss, *xs, results=len(xs)))[0])


def _loss(draw, x):
    """Most have weights, since a plain sum would hide a gradient that is in the wrong place."""
    if draw.chance(0.85):
        x = draw.op("mul", x, x if draw.chance(0.25) else draw.fresh(draw.shape(x), draw.dtype(x)))
    wide = draw.op("cast", x, to="f32") if draw.dtype(x).is_half else x
    return draw.op(draw.pick(["sum", "sum", "mean"]), wide)


class GradientGraph(RandomGraph):
    """Its values are finite, since PyTorch leaves open how far a NaN spreads in a gradient."""

    moves = MOVES

    def _grow(self):
        self._has_specials = False
        #: The first result of each `grad`.
        self.gradients = []
        super()._grow()
        while not self._differentiated(self._computed[:-5:-1]):
            self._latest = self.fresh(self.any_shape(), self.pick(_DTYPES))
            self._extend(self.moves, self.pick([1, 2, 3]))
        self._latest = self.gradients[-1]
        self._extend(self.moves, self.pick([0, 0, 1, 2]))
        if self.chance(0.5):
            self._differentiated([self._latest, self.gradients[-1]])

    def _differentiated(self, candidates):
        count = len(self.gradients)
        for name in candidates:
            kept = len(self._computed)
            self.attempt(differentiate, name)
            if len(self.gradients) > count:
                return True
            del self._computed[kept:]
        return False

    def any_dtype(self):
        return self.pick(_DTYPES) if self.chance(0.95) else super().any_dtype()

    def admits(self, value):
        return np.isfinite(value.array).all()

    def operations_for(self, names):
        return self._sketch.graph().operations_for(names)

    def behind(self, x):
        """It, and the tensors that the moves have computed it from."""
        needed = {x, *(name for each in self.operations_for([x]) for name in each.reads)}
        return [name for name in self.values if name in needed]


class SizedGradientGraph(GradientGraph, SizedGraph):
    pass


def random_gradient_graph(seed):
    return (SizedGradientGraph if seed % 7 < 2 else GradientGraph)(seed)


def written_spec(draw, in_f64=False):
    """The calls of its moves, at plain sizes and with each `grad` still whole; and their arrays."""

    def dtype(own):
        return "f64" if in_f64 and DType(own).is_float else DType(own).value

    real = draw.ranges.real if isinstance(draw, SizedGraph) else None
    needed, entries = set(draw.graph.outputs), []
    for name, (operator, inputs, attributes) in reversed(draw.calls.items()):
        if needed.isdisjoint(outputs := draw.results[name]):
            continue
        needed.update(each for each in inputs if isinstance(each, str))
        attributes = attributes | {key: dtype(attributes[key]) for key in attributes.keys() & {"to", "dtype"}}
        if in_f64 and operator.startswith("random_"):
            entries.append({"op": "cast", "inputs": [f"{name}_f32"], "output": outputs, "to": "f64"})
            outputs = [f"{name}_f32"]
        # The inputs after one that is skipped go by keyword.
        count = inputs.index(None) if None in inputs else len(inputs)
        attributes |= zip(OPERATORS[operator].keywords()[count:], inputs[count:], strict=False)
        entry = {"op": operator, "inputs": [*inputs[:count]], "output": outputs, **attributes}
        entries.append(map_sizes(real, entry))
    arrays = {
        name: x.astype(DType(dtype(x.dtype.name)).numpy) for name, x in draw.arrays.items() if name in needed
    }
    tensors = {
        name: {"shape": list(x.shape), "dtype": x.dtype.name, "constant": name in draw.graph.constants}
        for name, x in arrays.items()
    }
    tensors |= {name: {"memory": "core"} for name in draw.graph.outputs}
    return {"tensors": tensors, "operators": entries[::-1]}, arrays


def reference_of(spec, arrays):
    constants = {name: x for name, x in arrays.items() if spec["tensors"][name]["constant"]}
    inputs = {name: x for name, x in arrays.items() if name not in constants}
    return dynfuse.run_reference(spec, inputs, constants=constants)


def compare_with_autograd(draw):
    """The same calls in f64. What PyTorch leaves undefined is not compared."""
    from tests.support import torch_oracle  # Only this check needs PyTorch.

    spec, arrays = written_spec(draw, in_f64=True)
    theirs = torch_oracle.differentiable(spec, arrays)
    for name, got in reference_of(spec, arrays).items():
        wanted = theirs[name].numpy(force=True).astype(got.dtype)
        assert got.shape == wanted.shape, name
        defined = np.isfinite(wanted)
        # Rounding errors follow the size of the terms, which may cancel.
        floor = 1e-9 * max(1, abs(wanted[defined].astype(np.float64)).max(initial=0))
        np.testing.assert_allclose(got[defined], wanted[defined], 1e-7, floor, err_msg=name)
