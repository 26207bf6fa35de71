"""The references that are more than one NumPy call, against PyTorch in f64."""

from itertools import product

import numpy as np
import pytest

from tests.support.graphs import reference_of
from tests.support.operator_cases import sample

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def tensor(*shape, seed=0):
    return torch.tensor(sample(*shape, dtype="f64", seed=seed))


def assert_agrees(wanted, operator, *inputs, **attributes):
    got = reference_of(operator, *(each.numpy() for each in inputs), **attributes)
    np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-10, atol=1e-12, strict=True)


def test_activations():
    x = tensor(200) * 4
    assert_agrees(functional.gelu(x), "gelu", x)
    assert_agrees(functional.gelu(x, approximate="tanh"), "gelu", x, approximate="tanh")
    assert_agrees(functional.silu(x), "silu", x)
    assert_agrees(functional.softplus(x), "softplus", x)
    assert_agrees(functional.hardswish(x), "hard_swish", x)
    assert_agrees(functional.hardsigmoid(x), "hard_sigmoid", x, alpha=1 / 6)
    for name in ("elu", "selu", "softsign", "mish"):
        assert_agrees(getattr(functional, name)(x), name, x)
    assert_agrees(functional.celu(x, 2), "celu", x, alpha=2)


def test_softmax_and_norms():
    x, scale, bias = tensor(3, 5, 7), tensor(5, 7), tensor(5, 7, seed=1)
    assert_agrees(functional.softmax(x * 0.3, 1), "softmax", x, axis=1, beta=0.3)
    assert_agrees(functional.log_softmax(x * -2, 0), "softmax", x, axis=0, beta=-2, log=True)
    assert_agrees(functional.layer_norm(x, (5, 7), scale, bias), "layer_norm", x, scale, bias, axis=1)
    assert_agrees(functional.rms_norm(x, (5, 7), scale, 0.1), "rms_norm", x, scale, axis=-2, eps=0.1)
    scale, bias, mean, var = tensor(4, 5).abs()
    wanted = functional.batch_norm(x, mean, var, scale, bias)
    assert_agrees(wanted, "batch_norm", x, scale, bias, mean, var, axis=1)


@pytest.mark.parametrize(("groups", "stride", "dilation"), list(product([1, 2, 6], [1, (2, 3)], [1, (2, 1)])))
def test_conv2d(groups, stride, dilation):
    x, w, bias = tensor(2, 6, 9, 8), tensor(12, 6 // groups, 3, 2), tensor(12)
    attributes = {"stride": stride, "padding": (2, 1), "dilation": dilation, "groups": groups}
    wanted = functional.conv2d(x, w, bias, **attributes)
    assert_agrees(wanted, "conv2d", x, w, bias, layout="nchw", **attributes)
    wanted, x = wanted.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
    assert_agrees(wanted, "conv2d", x, w.permute(0, 2, 3, 1), bias, **attributes)
    assert_agrees(wanted, "conv2d", x, w.permute(2, 3, 1, 0), bias, weight_layout="hwio", **attributes)


@pytest.mark.parametrize(("kernel", "stride", "padding"), list(product([2, 3, (4, 5)], [1, 2, 3], [0, 1])))
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling(kernel, stride, padding, ceil_mode):
    x = tensor(2, 3, 7, 6)
    window = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    ours = {"kernel": kernel, "layout": "nchw", **window}
    assert_agrees(functional.max_pool2d(x, kernel, **window), "max_pool2d", x, **ours)
    for counts in (False, True):
        wanted = functional.avg_pool2d(x, kernel, count_include_pad=counts, **window)
        assert_agrees(wanted, "avg_pool2d", x, count_padding=counts, **ours)


@pytest.mark.parametrize("size", [(3, 4), (11, 16), (1, 5)])
def test_resize(size):
    x, ours = tensor(2, 3, 7, 5), {"size": size, "layout": "nchw"}
    wanted = functional.interpolate(x, size, mode="nearest")
    assert_agrees(wanted, "resize", x, coordinates="asymmetric", rounding="floor", **ours)
    wanted = functional.interpolate(x, size, mode="nearest-exact")
    assert_agrees(wanted, "resize", x, rounding="round_prefer_ceil", **ours)
    for coordinates in ("half_pixel", "align_corners"):
        wanted = functional.interpolate(x, size, mode="bilinear", align_corners=coordinates != "half_pixel")
        assert_agrees(wanted, "resize", x, mode="bilinear", coordinates=coordinates, **ours)


def test_attention():
    q, k, v, mask = tensor(2, 6, 5, 8), tensor(2, 2, 7, 8), tensor(2, 2, 7, 3), tensor(6, 1, 7)

    def theirs(**options):
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    assert_agrees(theirs(), "attention", q, k, v)
    assert_agrees(theirs(is_causal=True, scale=0.7), "attention", q, k, v, causal="start", scale=0.7)
    assert_agrees(theirs(attn_mask=mask), "attention", q, k, v, mask)
    assert_agrees(theirs(attn_mask=mask > -0.5), "attention", q, k, v, mask > -0.5)


@pytest.mark.parametrize(("groups", "stride", "dilation"), list(product([1, 3], [2, (2, 3)], [1, (2, 1)])))
def test_conv_transpose2d(groups, stride, dilation):
    x, w, bias = tensor(2, 6, 5, 4), tensor(6, 2, 3, 2), tensor(2 * groups)
    window = {"stride": stride, "padding": (2, 1), "output_padding": (1, 0), "dilation": dilation}
    wanted = functional.conv_transpose2d(x, w, bias, groups=groups, **window)
    assert_agrees(wanted, "conv_transpose2d", x, w, bias, layout="nchw", groups=groups, **window)


def test_group_norm_pixel_shuffle_and_bicubic():
    x, scale, bias = tensor(2, 8, 5, 3), tensor(8), tensor(8, seed=1)
    assert_agrees(functional.group_norm(x, 2, scale, bias), "group_norm", x, scale, bias, groups=2, axis=1)
    assert_agrees(functional.pixel_shuffle(x, 2), "depth_to_space", x, block=2, mode="crd", layout="nchw")
    wanted = functional.interpolate(x, scale_factor=1.5, mode="bicubic")
    assert_agrees(wanted, "resize", x, size=[7, 4], scale=1.5, mode="bicubic", layout="nchw")
