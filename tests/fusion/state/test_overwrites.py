"""A state that is read only where it is replaced keeps one buffer, and an optimiser's work is done early."""

import numpy as np
import pytest

import dynfuse
from tests.support.kernels import plan_of, spec_of
from tests.support.specs import load

#: Whether the state is overwritten, and the formulas. `new` is its next value.
CASES = {
    "a map": (True, "new = s * 0.5 + x"),
    "a product's epilogue": (True, "new = s * 0.5 + a @ b"),
    "an earlier reader": (True, "h = s @ transpose(b)", "new = s * 0.5 + h @ b / 200"),
    "its neighbours": (False, "new = s * 0.5 + roll(s, shift=1, axis=1) / 4"),
    "its transpose": (False, "new = s * 0.5 + reshape(transpose(s), shape=s.shape) / 4"),
    "a product's operand": (False, "new = s * 0.5 + s @ c / 200"),
}


def looping(formulas):
    shapes = {"s": [131, 133], "x": [131, 133], "a": [131, 19], "b": [19, 133], "c": [133, 133]}
    tensors = {name: {"shape": shape, "data": {"random": "normal"}} for name, shape in shapes.items()}
    tensors["s"] |= {"next": "new", "memory": "core"}
    return {"tensors": tensors, "operators": list(formulas), "steps": 3}


@pytest.mark.parametrize("name", CASES)
def test_steps_give_the_reference(name, placement):
    is_overwritten, *formulas = CASES[name]
    spec = looping(formulas)
    assert bool(plan_of(load(spec), placement["target"]).in_place) == is_overwritten
    got, wanted = dynfuse.compile(spec, **placement).run(), dynfuse.run_reference(spec)
    np.testing.assert_allclose(got["s"], wanted["s"], rtol=1e-4, atol=1e-4)


def trained(layers):
    weight = {"shape": [256, 256], "trainable": True, "data": {"random": "normal"}}
    layer = {"inputs": ["x"], "tensors": {"w": weight}, "operators": ["y = tanh(x @ w)"], "output": "y"}
    formula, train = f"y = sum(layer(x, repeat={layers}))", {"loss": "y", "optimizer": "adamw"}
    return plan_of(spec_of("x: f32[4096, 256]", formula, blocks={"layer": layer}, train=train))


def test_weights_and_moments_are_updated_in_place():
    plan = trained(3)
    assert sum(plan.buffers[name].tensor.size == 256 * 256 for name in plan.in_place) == 3 * 3


def test_a_layer_keeps_its_activation_and_not_its_gradient():
    activation = 4096 * 256 * 4
    assert trained(8).auxiliary_bytes - trained(4).auxiliary_bytes < 5 * activation
