"""Fourier transforms, sampling at positions, and random numbers."""

import numpy as np
import pytest

import dynfuse
from dynfuse.onnx import Backend
from dynfuse.onnx_import.importer import import_model
from tests.support.onnx_models import node_agrees, normal, one_node, parse


def result(model, feed):
    return dynfuse.run_reference(import_model(model).spec(), feed)["y"]


@pytest.mark.parametrize("transform", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(
    ("size", "length"), [(9, 9), (9, 6), (5, 15), (1000, 1024), (1031, 1031), (700, 2 * 521)]
)
def test_transforms_of_short_composite_and_prime_lengths(size, length, transform):
    x = normal(2, size, 3, 1 if transform == "rfft" else 2)
    inputs, flags = {"x": x, "n": np.array(length), "a": np.array(1)}, {"inverse": "i", "onesided": "r"}
    attributes = {name: int(letter in transform) for name, letter in flags.items()}
    got = result(*one_node("DFT", inputs, constants="na", symbolic={"x": "b"}, **attributes))
    signal = x[..., 0] if transform == "rfft" else x.view(np.complex64)[..., 0]
    wanted = getattr(np.fft, transform)(signal * np.float64(1), length, 1)
    parts = np.stack([wanted.real, wanted.imag][: got.shape[-1]], -1)
    np.testing.assert_allclose(got, parts, atol=2e-6 * abs(parts).max())


@pytest.mark.parametrize(("parts", "onesided", "window"), [(1, 1, normal(12)), (1, 0, None)])
def test_short_time_transforms(parts, onesided, window):
    inputs = {"x": normal(2, 50, parts), "s": np.array(5), "w": window, "n": np.array(12)}
    node_agrees("STFT", inputs, constants="swn", symbolic={"x": "bt"}, onesided=onesided, tolerance=1e-4)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode, padding_mode, align_corners):
    inputs, attributes = {"x": normal(2, 3, 5, 4), "grid": normal(2, 6, 3, 2)}, {"padding_mode": padding_mode}
    node_agrees("GridSample", inputs, version=16, mode=mode, align_corners=align_corners, **attributes)


@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("mode", "samples"), [("avg", 0), ("avg", 2), ("max", 3)])
def test_regions_inside_across_and_outside_an_image(mode, samples, coordinates):
    corners = np.random.default_rng(0).uniform(-12, 36, (40, 2, 2)).astype(np.float32)
    inputs = {"x": normal(2, 3, 9, 12), "boxes": np.sort(corners, 1).reshape(-1, 4), "i": np.arange(40) % 2}
    attributes = {"mode": mode, "sampling_ratio": samples, "coordinate_transformation_mode": coordinates}
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    node_agrees("RoiAlign", inputs, symbolic={"boxes": "r", "i": "r", "x": "nchw"}, **attributes, **sizes)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomUniform<shape = [1, 20000], low = 2.0, high = 5.0>()", 3.5, 0.75**0.5),
        ("RandomUniformLike<dtype = 11>(x)", 0.5, 12**-0.5),
        ("RandomNormal<shape = [1, 20000], mean = -1.0, scale = 0.5, seed = 3.0>()", -1, 0.5),
        ("RandomNormalLike(x)", 0, 1),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial<sample_size = 20000>(logits)", 1.5, 0.75**0.5),
    ],
)
def test_distributions(node, mean, deviation):
    model = parse(f"(float[1, n] x) => (y) {{ y = {node} }}", logits=np.float32([[0, -np.inf, np.log(3)]]))
    y = result(model, {"x": np.full((1, 20000), 0.2, np.float32)})
    assert y.shape == (1, 20000)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=4 * deviation / 20000**0.5)


def test_each_node_and_each_counter_draws_other_numbers():
    model = parse("(float[64] x) => (y, z) { y = RandomNormalLike(x) z = RandomNormalLike(x) }")
    prepared, feed = Backend.prepare(model), {"x": normal(64)}
    first, second = prepared.run(feed), prepared.run(feed)
    assert len({each.tobytes() for each in (*first, *second)}) == 4
    again = dynfuse.run_reference(import_model(model).spec(), {**feed, "random_counter": 1})
    np.testing.assert_allclose(again["y"], second["y"], atol=1e-5)
