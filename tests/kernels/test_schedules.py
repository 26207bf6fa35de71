"""Which family and schedule a kernel gets by default. No device is needed."""

import re

import pytest

from tests.support.kernels import run_kernels, spec_of

GATHERED_CHUNK = re.compile(r"shared\[.*\] = ")
PRODUCT = "y = matmul(a, b, transpose_b=true)"
STEM = ("x: f16[32, 224, 224, 3]; const w: f16[64, 7, 7, 3]", "y = conv2d(x, w, stride=2, padding=3)")


@pytest.mark.parametrize(
    ("target", "dtype", "tf32", "schedule"),
    [
        ("wgmma", "f16", False, "contraction wgmma"),
        ("wgmma", "bf16", False, "contraction wgmma"),
        ("mma", "f16", False, "contraction mma"),
        ("wgmma", "f32", False, "contraction tiled"),
        ("wgmma", "f32", True, "contraction wgmma"),
        ("wgmma", "f64", True, "contraction tiled"),
        ("portable", "f16", False, "contraction tiled"),
        ("cpu", "f32", True, "contraction cpu"),
    ],
)
def test_tensor_cores_take_narrow_types_only(target, dtype, tf32, schedule):
    spec = spec_of(f"a: {dtype}[99, 70]; b: {dtype}[51, 70]", PRODUCT)
    [kernel] = run_kernels(spec, target, tf32=tf32)
    assert str(kernel.schedule).startswith(schedule)


def test_a_vector_times_a_matrix_is_a_reduction():
    [kernel] = run_kernels(spec_of("a: f32[1, 512]; b: f32[1000, 512]", PRODUCT))
    assert kernel.schedule.family == "row"


def test_a_padded_convolution_of_few_pixels_is_still_a_contraction():
    spec = spec_of("x: f32[1, 2, 2, 64]; const w: f32[64, 3, 3, 64]", "y = conv2d(x, w, padding=1)")
    [kernel] = run_kernels(spec, "cpu")
    assert kernel.schedule.family == "contraction"


def test_a_small_batch_splits_k_in_one_launch():
    [kernel] = run_kernels(spec_of("a: f16[8, 8192]; b: f16[512, 8192]", PRODUCT), "wgmma")
    assert kernel.schedule.splits > 1
    assert len(kernel.launches) == 1


@pytest.mark.parametrize(("k", "entries"), [(1024, ["run"]), (1000, ["repack", "run"])])
def test_rows_that_straddle_sectors_are_repacked(k, entries):
    [kernel] = run_kernels(spec_of(f"a: f16[2048, {k}]; b: f16[2048, {k}]", PRODUCT), "wgmma")
    assert [launch.entry for launch in kernel.launches] == entries


def test_three_channels_are_padded_and_then_copied_asynchronously():
    padding, product = run_kernels(spec_of(*STEM), "wgmma")
    assert padding.schedule.family == "map"
    # A gathered chunk is assigned to `shared`, as those of the small photo are.
    [gathering] = run_kernels(spec_of(STEM[0].replace("32, 224, 224", "1, 32, 32"), STEM[1]), "wgmma")
    assert GATHERED_CHUNK.search(gathering.source) and not GATHERED_CHUNK.search(product.source)
    assert len(run_kernels(spec_of(*STEM), "portable")) == 1


@pytest.mark.parametrize(
    ("shape", "axis", "words"),
    [
        ("4096, 1024", 1, "row x4"),
        ("4096, 77", 1, "row x1"),
        ("512, 200000", 1, "streamed"),
        ("2, 2000000", 1, "split"),
        ("64, 100, 4096", 1, "column x4"),
    ],
)
def test_rows_are_scheduled_by_their_shape(shape, axis, words):
    [kernel] = run_kernels(spec_of(f"x: f32[{shape}]", f"y = softmax(x, axis={axis})"))
    assert words in str(kernel.schedule)


@pytest.mark.parametrize(
    ("formula", "is_tiled"), [("y = transpose(x) + 1", True), ("y = x + x[:, :1]", False)]
)
def test_a_map_is_tiled_only_when_it_transposes(formula, is_tiled):
    [kernel] = run_kernels(spec_of("x: f32[256, 512]", formula))
    assert ("tiled" in kernel.schedule.details) == is_tiled
