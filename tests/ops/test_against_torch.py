"""Every operator's NumPy reference against PyTorch."""

from itertools import product

import numpy as np
import pytest
import torch

import dynfuse
from dynfuse.ops import OPERATORS
from tests.support import torch_oracle
from tests.support.graphs import reference_of
from tests.support.operator_cases import GROUPS, RELATIVE, case, mismatches, sample, spec_of
from tests.support.torch_oracle.operators import FUNCTIONS


def f64(*shape, seed=0):
    return sample(*shape, dtype="f64", seed=seed)


def combinations(**choices):
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _activations():
    x = f64(200) * 4
    for name in ("gelu", "silu", "softplus", "hard_swish", "elu", "selu", "softsign", "mish"):
        yield case(name, x, floor=1e-3)
    yield case("gelu", x, approximate="tanh", floor=1e-3)
    yield case("hard_sigmoid", x, alpha=1 / 6, beta=0.25, floor=1)
    yield case("elu", x, alpha=0.5, floor=RELATIVE)
    yield case("celu", x, alpha=2, floor=RELATIVE)
    yield case("selu", x, alpha=2, gamma=3, floor=RELATIVE)


def _rows():
    x, per_channel = f64(3, 6, 7), abs(f64(4, 6))
    for name in ("sum", "mean", "prod", "max", "min", "l1_norm", "sum_square", "l2_norm", "logsumexp"):
        yield case(name, x, axis=[-1, 0], keepdims=True, floor=1)
    yield case("argmin", x, axis=0, keepdims=True)
    for name in ("cumsum", "cumprod"):
        for attributes in combinations(axis=[1], exclusive=[False, True], reverse=[False, True]):
            yield case(name, x, floor=1, **attributes)
    yield case("softmax", x, axis=1, beta=0.3, floor=RELATIVE)
    yield case("layer_norm", x, f64(6, 7), f64(6, 7, seed=1), axis=1, floor=1)
    yield case("rms_norm", x, f64(6, 7), axis=-2, eps=0.1, floor=RELATIVE)
    yield case("batch_norm", x, *per_channel, axis=1, eps=0.1, floor=1)
    yield case("group_norm", x, *per_channel[:2], axis=1, eps=0.1, groups=2, floor=1)
    yield case("instance_norm", x, *per_channel[:2], axis=1, eps=0.1, floor=1)


def _products():
    yield case("gemm", f64(3, 5), f64(4, 5), f64(4), transpose_b=True, floor=1)
    q, k, v, mask = f64(2, 6, 5, 8), f64(2, 2, 7, 8), f64(2, 2, 7, 3), f64(6, 1, 7)
    for masks, causal in product([[], [mask], [mask > -0.5]], [False, "start", "end"]):
        yield case("attention", q, k, v, *masks, causal=causal, scale=0.7, floor=1)


def _layouts():
    """The letters of 1, 2 and 3 spatial axes, with the channels first and last."""
    return [(axes, layout) for axes in ("w", "hw", "dhw") for layout in (f"nc{axes}", f"n{axes}c")]


def _image(layout):
    return f64(*({"n": 2, "c": 6, "d": 5, "h": 7, "w": 6}[letter] for letter in layout))


def _weights(layout, **channels):
    return f64(*(({"d": 2, "h": 3, "w": 2} | channels)[letter] for letter in layout))


def _convolutions():
    for (axes, layout), groups in product(_layouts(), [1, 2, 6]):
        rank, x = len(axes), _image(layout)
        steps, pairs = [2, 3, 2][:rank], [2, 0, 1, 1, 0, 1][: 2 * rank]
        window = {"dilation": [1, [2, 1, 2][:rank]], "padding": [[2, 1, 0][:rank], pairs]}
        common = {"layout": layout, "groups": groups, "floor": 5}
        for order in (f"oi{axes}", f"o{axes}i", f"{axes}io"):
            w = _weights(order, o=12, i=6 // groups)
            for each in combinations(stride=[1, steps], weight_layout=[order], method=["gemm"], **window):
                yield case(f"conv{rank}d", x, w, f64(12), **each, **common)
        w = _weights(f"i{axes}o" if layout.endswith("c") else f"io{axes}", i=6, o=2)
        for each in combinations(stride=[2, steps], output_padding=[[1, 0, 1][:rank]], **window):
            yield case(f"conv_transpose{rank}d", x, w, f64(2 * groups), **each, **common)


def _pooling():
    for axes, layout in _layouts():
        rank, x = len(axes), _image(layout)
        common = {"layout": [layout], "stride": [1, 2, 3], "ceil_mode": [False, True]}
        windows = combinations(kernel=[2, 3, [4, 5, 3][:rank]], padding=[0, 1], **common)
        windows += combinations(
            kernel=[2], dilation=[1, 2], padding=["valid", "same", [1, 0] * rank], **common
        )
        for window in windows:
            yield case(f"max_pool{rank}d", x, **window)
            for counts in (False, True):
                yield case(f"avg_pool{rank}d", x, count_padding=counts, floor=1, **window)


def _resizing():
    centred = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"]
    x, coordinates = _image("nhwc"), [*centred, "asymmetric", "align_corners"]
    sizes, modes = [[3, 4], [11, 16], [1, 5]], ["nearest", "bilinear", "bicubic"]
    for attributes in combinations(size=sizes, mode=modes, coordinates=coordinates):
        yield case("resize", x, floor=1, **attributes)
    for attributes in combinations(mode=modes, coordinates=coordinates):
        yield case("resize", x, size=[5, 13], scale=[0.75, 2.25], cubic_a=-0.5, floor=1, **attributes)


#: Beside the cases that devices run, these combine attributes in more ways than there is time to compile.
CASES = GROUPS | {
    f"attributes-of{make.__name__.replace('_', '-')}": list(make())
    for make in (_activations, _rows, _products, _convolutions, _pooling, _resizing)
}


def test_every_operator_is_written_in_pytorch():
    assert set(FUNCTIONS) == set(OPERATORS) - {"grad"}


def test_every_attribute_has_a_case():
    given = {(each.operator, key) for cases in CASES.values() for each in cases for key in each.attributes}
    assert given == {(name, key) for name, operator in OPERATORS.items() for key in operator.model_fields}


@pytest.mark.parametrize("group", CASES)
def test_the_reference_agrees_with_pytorch(group):
    spec, inputs = spec_of(CASES[group])
    got, wanted = dynfuse.run_reference(spec, inputs), torch_oracle.outputs_of(spec, inputs)
    failures = list(mismatches(CASES[group], got, wanted, "PyTorch"))
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("scale", [(0.5, 0.75), (1.5, 3.25), (0.25, 1)])
@pytest.mark.parametrize(
    ("mode", "attributes"),
    [
        ("nearest", {"coordinates": "asymmetric", "rounding": "floor"}),
        ("nearest-exact", {"rounding": "round_prefer_ceil"}),
        ("bicubic", {"mode": "bicubic"}),
    ],
)
def test_resizing_that_the_oracle_composes_agrees_with_interpolate(mode, attributes, scale):
    x = _image("nchw")
    wanted = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=scale, mode=mode).numpy()
    got = reference_of("resize", x, size=wanted.shape[2:], scale=scale, layout="nchw", **attributes)
    np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-12, strict=True)
