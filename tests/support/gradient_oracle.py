"""An operator's first and second gradients, by `grad` and by PyTorch's autograd, in f64."""

from dataclasses import replace

import numpy as np
import torch

import dynfuse
from dynfuse.ops import OPERATORS
from dynfuse.ops.elementwise import Elementwise
from tests.support import torch_oracle
from tests.support.operator_cases import sample, spec_of


def is_float(operand):
    return isinstance(operand, np.ndarray) and operand.dtype.kind not in "iub"


def in_f64(case):
    """The case with ordinary numbers in f64. Its kinks and ties stay, as does a mask's -inf."""

    def tamed(x):
        x = x.astype(np.float64)
        is_mask = np.isneginf(x) if case.operator.startswith("attention") else False
        return np.where((abs(x) <= 100) | is_mask, x, 0.75)

    inputs = [tamed(x) if is_float(x) else x for x in case.inputs]
    if issubclass(OPERATORS[case.operator], Elementwise):
        # Or one pair outside the domain would spoil the sum of a whole row.
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        inputs = [np.broadcast_to(x, shape).copy() if is_float(x) else x for x in inputs]
    return replace(case, inputs=tuple(inputs))


def gradients_of(case, run=dynfuse.run_reference):
    """Ours and PyTorch's, by name. The second ones are also taken for the weights of the first's loss."""
    spec, inputs = spec_of([in_f64(case)])
    xs = [name for name, x in inputs.items() if is_float(x)]
    values = torch_oracle.differentiable(spec, inputs)
    ys = [name for name in spec["operators"][0]["output"] if values[name].is_floating_point()]
    if not (xs and ys):
        return {}, {}
    wanted = {}
    for order, terms in (("first", ys), ("second", [f"first_{x}" for x in xs])):
        weights = {f"weight_{y}": sample(*values[y].shape, dtype="f64", seed=y) for y in terms}
        inputs |= weights
        values |= {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
        names = [f"{order}_{x}" for x in xs]
        loss = " + ".join(f"sum(cast({y}, to=f64) * weight_{y})" for y in terms)
        spec["operators"].append(f"{', '.join(names)} = grad({loss}, {', '.join(xs)})")
        spec["tensors"] |= {name: {"shape": list(x.shape), "dtype": "f64"} for name, x in weights.items()}
        spec["tensors"] |= {name: {"memory": "core"} for name in names}
        total = sum((values[y] * values[f"weight_{y}"]).sum() for y in terms)
        found = torch.autograd.grad(total, [values[x] for x in xs], create_graph=True, materialize_grads=True)
        values |= zip(names, found, strict=True)
        wanted |= {name: values[name].numpy(force=True) for name in names}
        xs = [*xs, *weights]
    return run(spec, inputs), wanted


def check_gradients(case, run=dynfuse.run_reference):
    """Returns how many elements were compared. Those that PyTorch leaves undefined are not."""
    got, wanted = gradients_of(case, run)
    for name, expected in wanted.items():
        assert got[name].shape == expected.shape, f"{name} of {case}"
        defined = np.isfinite(expected)
        np.testing.assert_allclose(
            got[name][defined], expected[defined], 1e-7, 1e-9, err_msg=f"{name} of {case}"
        )
    return sum(np.isfinite(each).sum() for each in wanted.values())
