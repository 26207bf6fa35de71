"""Gradients at kinks, ties and zeros, in 16 bits, at run-time sizes, and what they cost."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dynfuse
from tests.support.gradient_oracle import check_gradients
from tests.support.kernels import run_kernels, spec_of
from tests.support.operator_cases import array, case, sample
from tests.support.sized import check_range


def spec_on(x, *formulas):
    tensors = {"x": {"shape": list(x.shape), "dtype": x.dtype.name}, "y": {"memory": "core"}}
    return {"tensors": tensors, "operators": list(formulas)}


#: PyTorch's own functions, where the operators' oracle has to compose some.
KINKED = {
    "relu(x)": torch.relu,
    "abs(x)": torch.abs,
    "leaky_relu(x)": functional.leaky_relu,
    "prelu(x, 0.25)": lambda x: functional.prelu(x, x.new_full([1], 0.25)),
    "elu(x, alpha=2)": lambda x: functional.elu(x, 2),
    "hard_swish(x)": functional.hardswish,
    "hard_sigmoid(x, alpha=1 / 6)": functional.hardsigmoid,
    "clamp(x, min=0, max=3)": lambda x: x.clamp(0, 3),
    "maximum(x, 0)": lambda x: x.maximum(x.new_zeros(())),
    "minimum(x, -x)": lambda x: x.minimum(-x),
    "x ** 0 + x ** 1 + x ** 2": lambda x: x**0 + x**1 + x**2,
    "abs(x) ** floor(x * x)": lambda x: x.abs() ** (x * x).floor(),
    "0 ** abs(x)": lambda x: 0 ** x.abs(),
    "atan2(x, x)": lambda x: x.atan2(x),
    "max(x, axis=1)": lambda x: x.amax(1),
    "min(x)": torch.amin,
    "prod(x, axis=1)": lambda x: x.prod(1),
    "cumprod(x)": lambda x: x.cumprod(1),
    "l1_norm(x, axis=1)": lambda x: x.norm(1, 1),
    "l2_norm(x, axis=1)": lambda x: x.norm(2, 1),
    "std(x, axis=1)": lambda x: x.std(1),
}
KINKS = array([[0, 0, 0, 0], [3, -3, 3, 1], [2, 0, -3, 2], [1, 0, 2, 0], [0.1] * 4])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_at_kinks_ties_and_zeros_a_gradient_is_pytorchs(is_compiled):
    spec = spec_on(KINKS, f"y = stack({', '.join(f'grad(sum({each}), x)' for each in KINKED)})")
    inputs = {"x": KINKS}
    got = (
        dynfuse.compile(spec, device="cpu").run(inputs)
        if is_compiled
        else dynfuse.run_reference(spec, inputs)
    )
    x = torch.tensor(KINKS, requires_grad=True)
    for ours, (formula, function) in zip(got["y"], KINKED.items(), strict=True):
        (theirs,) = torch.autograd.grad(function(x).sum(), x)
        np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, equal_nan=False, err_msg=formula)


ZEROS = array([[0, 2, 0, 3, 0], [1.5, 0, -2, 3, 1], [2, 3, 0, 0, -1], [1, 2, 3, 4, 5]])


@pytest.mark.parametrize(
    "each",
    [
        case("prod", ZEROS, axis=1),
        case("prod", ZEROS[1:, :2]),
        case("cumprod", ZEROS),
        case("cumprod", ZEROS, exclusive=True, reverse=True),
        case("max", ZEROS.clip(max=2), axis=1),
        case("sort", ZEROS, descending=True, results=2),
        case("slice", ZEROS, starts=[9, 1], ends=[None, 1], steps=[-3, 2]),
        case("slice", sample(*[2] * 7, 5), starts=[0], ends=[None], axes=[7], steps=[2]),
        case("tile", sample(2, 1, 2, 1, 3), repeats=[5, 2, 1, 4, 2]),
        case("tile", ZEROS, repeats=[0, 2]),
    ],
    ids=str,
)
def test_second_gradients_are_right_in_corners(each):
    assert check_gradients(each)


def test_a_third_gradient_passes_three_zeros():
    x = array([0, 2, 0, 5, 0])
    spec = spec_on(x, "y = grad(grad(grad(sum(cumprod(x)), x)[0], x)[2], x)")
    assert dynfuse.run_reference(spec, {"x": x})["y"].tolist() == [0, 6, 0, 2, 10]


@pytest.mark.parametrize("fuse", [True, False])
def test_a_maximum_in_16_bits_finds_its_element_whatever_is_rounded(fuse, placement):
    x = sample(9, 40, dtype="bf16")
    spec = spec_on(x, "t = x * 1.1", "m = max(t, axis=1)", "y = grad(sum(m), t)")
    spec["tensors"]["m"] = {"memory": "core"}
    compiled = dynfuse.compile(spec, fuse=fuse, **placement).run({"x": x})
    for got in (compiled, dynfuse.run_reference(spec, {"x": x})):
        assert np.all(got["y"][np.arange(9), x.argmax(1)] > 0)
        np.testing.assert_array_equal(got["y"].astype(float).sum(1), 1)


@pytest.mark.parametrize(("dtype", "bound"), [("f32", 1e-5), ("bf16", 2e-4)])
def test_the_slope_of_gelu_keeps_its_relative_error_bound(dtype, bound, placement):
    x = array(np.linspace(-4, 16, 20_001), dtype)
    spec = spec_on(x, "y = cast(gelu_backward(1, x), to=f32)")
    got, wanted = dynfuse.compile(spec, **placement).run({"x": x}), dynfuse.run_reference(spec, {"x": x})
    # Where the slope crosses 0, the rounding of x itself counts.
    np.testing.assert_allclose(got["y"], wanted["y"], rtol=bound, atol=2e-8)


def test_dropout_drops_what_random_uniform_draws_and_its_gradient_does_too():
    x = abs(sample(50, 40)) + 1
    noise = spec_on(x, "y = random_uniform(7, shape=x.shape, name=d)")
    dropped = spec_on(x, "z = dropout(x, 7, rate=0.25, name=d)", "y = stack(z / x, grad(sum(z), x))")
    wanted = (dynfuse.run_reference(noise, {"x": x})["y"] >= 0.25) / 0.75
    np.testing.assert_allclose(dynfuse.compile(dropped, device="cpu").run({"x": x})["y"], [wanted] * 2, 1e-6)


@pytest.mark.parametrize(
    ("formula", "kept"),
    [("relu(x)", {"z"}), ("leaky_relu(x)", {"z"}), ("gelu(x)", {"x"}), ("dropout(x, 3)", set())],
)
def test_a_rule_keeps_no_more_of_the_forward_pass_than_it_needs(formula, kept):
    spec = spec_of("x: bf16[64, 64]; g: bf16[64, 64]", f"z = {formula}", "y = grad(sum(z * g), x)")
    backward = [each for each in spec.graph.operations_for(["y"]) if each.outputs != ("z",)]
    assert {name for each in backward for name in each.reads} & {"x", "z"} == kept


@pytest.mark.parametrize(
    "formula",
    [
        "gelu(x)",
        "x[::-3, 1::2]",
        "roll(x, shift=3)",
        "max(x, axis=1)",
        "std(x, axis=1)",
        "logsumexp(x, axis=1)",
    ],
)
def test_a_gradient_is_one_kernel(formula):
    spec = spec_of("x: bf16[512, 256]", f"y = grad(sum(sin({formula})), x)")
    assert len(run_kernels(spec, "mma")) == 1


SIZED = {
    "views": "pad(x[:, ::-2], pads=[[1, 0], [2, 1]], mode=reflect) + tile(x[:1, 1:2], repeats=[4, 1])",
    "margins": "pad(pad(x[:, 1::3], pads=[[0, 0], [1, 2]], mode=wrap), pads=[[1, 0], [2, 3]], mode=edge)",
    "rows": "cumprod(cos(x)) * max(x, axis=1, keepdims=true) + std(x, axis=1, keepdims=true)",
}


@pytest.mark.parametrize("name", SIZED)
def test_one_plan_gives_gradients_throughout_a_range(name, placement):
    formula = f"y = grad(sum(sin({SIZED[name]})), x)"
    check_range("x: f32[3, $n]", formula, bounds={"n": (9, 40)}, placement=placement)
