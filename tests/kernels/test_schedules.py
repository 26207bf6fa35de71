"""Which family and schedule a kernel gets by default. No device is needed."""

import re

import pytest

from dynfuse.graph import Stage
from tests.support.family_cases import family_case
from tests.support.kernels import plan_of, run_kernels, spec_of

GATHERED_CHUNK = re.compile(r"shared\)?\[.*\] = ")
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


@pytest.mark.parametrize(
    ("n", "k", "schedule"), [(1000, 512, "contraction skinny"), (1000, 500, "row"), (9, 4096, "row")]
)
def test_a_vector_times_a_matrix_takes_no_tiles(n, k, schedule):
    [kernel] = run_kernels(spec_of(f"a: f32[1, {k}]; b: f32[{n}, {k}]", PRODUCT))
    assert str(kernel.schedule).startswith(schedule)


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


@pytest.mark.parametrize(("k", "launches"), [(1000, 2), (3000, 1)])
def test_long_rows_may_straddle_sectors_beside_a_packed_operand(k, launches):
    [kernel] = run_kernels(spec_of(f"a: f16[20000, {k}]; const b: f16[2048, {k}]", PRODUCT), "wgmma")
    assert len(kernel.launches) == launches


def test_straddling_rows_get_wide_tiles_even_with_a_heavy_epilogue():
    tensors = "a: f16[31000, 3000]; const b: f16[1024, 3000]"
    [kernel] = run_kernels(spec_of(tensors, "y = gelu(matmul(a, b, transpose_b=true))"), "wgmma")
    assert kernel.choice.configuration["tile_n"] == 256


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


@pytest.mark.parametrize("target", ["portable", "mma", "wgmma"])
@pytest.mark.parametrize(
    "name",
    ["attention-decode", "attention-few-queries", "attention-empty-splits", "matmul-deep", "matmul-deep-f32"],
)
def test_small_results_are_split_and_then_merged(name, target):
    [kernel] = run_kernels(family_case(name)[0], target)
    assert [launch.entry for launch in kernel.launches][-2:] == ["run", "merge"]


def test_heads_that_share_their_keys_share_a_work_group():
    spec = spec_of(
        "q: f16[3, 32, 1, 64]; k: f16[3, 8, 200, 64]; v: f16[3, 8, 200, 64]", "y = attention(q, k, v)"
    )
    [kernel] = run_kernels(spec, "wgmma")
    assert [launch.groups for launch in kernel.launches] == [3 * 8]


@pytest.mark.parametrize(("queries", "schedule"), [(1, "attention decode cpu"), (3, "attention cpu")])
def test_a_cpu_puts_queries_in_lanes_only_if_there_are_enough(queries, schedule):
    tensors = f"q: f16[1, 8, {queries}, 64]; k: f16[1, 2, 200, 64]; v: f16[1, 2, 200, 64]"
    [kernel] = run_kernels(spec_of(tensors, "y = attention(q, k, v)"), "cpu")
    assert str(kernel.schedule).startswith(schedule)


def test_a_callers_nchw_input_is_repacked_and_then_copied_asynchronously():
    [kernel] = run_kernels(family_case("convolution-repacked")[0], "wgmma")
    assert kernel.launches[0].entry == "repack" and not GATHERED_CHUNK.search(kernel.source)


def test_only_neighbours_across_rows_make_a_stencil():
    [kernel] = run_kernels(family_case("stencil")[0])
    assert "patch" in kernel.schedule.details
    taps = " + ".join(f"x[:, {tap}:{tap + 500}]" for tap in range(7))
    [kernel] = run_kernels(spec_of("x: f32[900, 512]", f"y = {taps}"))
    assert "patch" not in kernel.schedule.details


def test_channels_stay_last_through_groups():
    spec = spec_of(
        "x: f16[4, 80, 16, 16]; const w: f16[80, 40, 3, 3]; const v: f16[8, 80, 1, 1]",
        "h = group_norm(conv2d(x, w, groups=2, padding=1, layout=nchw), axis=1, groups=4)",
        "y = conv2d(h, v, layout=nchw)",
    )
    plan = plan_of(spec, "wgmma")
    grouped, norm, _ = plan.stage_kernels(Stage.RUN)
    assert plan.buffers[grouped.results[0]].tensor.shape == (4, 16, 16, 80)
    assert str(norm.schedule).startswith("column x8") and "20 interleaved" in norm.schedule.details


@pytest.mark.parametrize(
    ("n", "k", "copy", "launches"),
    [(256, 500, "copy_async_8(", 1), (256, 502, "copy_async_4(", 1), (4096, 500, "", 2), (256, 501, "", 2)],
)
def test_badly_aligned_rows_are_copied_in_pieces_unless_a_repack_pays(n, k, copy, launches):
    [kernel] = run_kernels(spec_of(f"a: bf16[50000, {k}]; const b: bf16[{n}, {k}]", PRODUCT), "wgmma")
    assert copy in kernel.source
    assert len(kernel.launches) == launches
    assert not GATHERED_CHUNK.search(kernel.source)


@pytest.mark.parametrize("columns", [32, 96, 160])
def test_a_transposed_operand_is_copied_whatever_its_width(columns):
    spec = spec_of(f"x: f16[400, 3000, {columns}]", "y = matmul(x, x, transpose_a=true)")
    [kernel] = run_kernels(spec, "wgmma")
    assert not GATHERED_CHUNK.search(kernel.source)


def test_small_results_of_long_sums_fill_the_device():
    [kernel] = run_kernels(spec_of("x: f32[134, 30000, 16]", "y = matmul(x, x, transpose_a=true)"), "wgmma")
    assert "16x32" in kernel.schedule.details
    assert kernel.launches[0].groups * kernel.launches[0].group_size > 132 * 512
