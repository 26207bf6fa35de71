"""Faults of drivers' compilers, which `Workaround` and the templates steer around, on every compiler here."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import dynfuse
from dynfuse.kernels.code import Launch
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
from tests.support.differential import wide_indices
from tests.support.kernels import assert_close, reference_values, run, run_plan, spec_of

#: Valid OpenCL C. Intel's CPU runtime 2026.2.1 vectorises the second loop, and then reads the wrong column.
STRIDED_READ = """
static inline __attribute__((always_inline))
void put(global float *restrict y, global const float *restrict c, int row, float total) {
  y[row] = total + c[row];
}

kernel void run(global const float *restrict a, global const float *restrict c, global float *restrict y) {
  float totals[36][16];
  _Pragma("unroll 1") for (int row = 0; row < 36; row++)
    for (int column = 0; column < 16; column++) totals[row][column] = column ? 0 : a[row];
  const int rows = min(36, 36), columns = min(1, 16);
  for (int row = 0; row < rows; row++)
    for (int column = 0; column < columns; column++) put(y, c, row, totals[row][column]);
}
"""

#: Valid too. The same compiler copies `own` past each barrier, and uses freed memory as it does.
MANY_BARRIERS = (
    "kernel void run(volatile global int *y) { const int own = get_local_id(0) ^ 1; y[own] = 1;"
    + "for (int turn = 0; turn < y[64]; turn++) { y[own] += turn; barrier(CLK_GLOBAL_MEM_FENCE); }" * 30
    + "y[own] += 2; }"
)
#: Builds its argument on Intel's runtime with pyopencl alone, in whatever environment it is given.
BUILD_ON_INTEL = """
import sys
import pyopencl as cl
(intel,) = {platform.name: platform for platform in cl.get_platforms() if "Intel" in platform.name}.values()
cl.Program(cl.Context(intel.get_devices()), sys.argv[1]).build(cache_dir=False)
"""


@pytest.fixture(params=["intel", "pocl", "rusticl", pytest.param("gpu", marks=pytest.mark.gpu)])
def compiler(request):
    try:
        open_device(request.param)
    except dynfuse.DeviceError as error:
        pytest.skip(error.cause)
    return request.param


def has_avx512(compiler):
    """The minimal kernels were found on such CPUs, and on one with AVX2 alone they compile correctly."""
    return open_device(compiler).info.handle.native_vector_width_float >= 16


def results(compiler, *formulas, outputs="y", target=None, **inputs):
    spec = {"tensors": {name: {} for name in [*inputs, *outputs.split()]}, "operators": list(formulas)}
    return dynfuse.compile(spec, device=compiler, target=target).run(inputs)


@pytest.mark.parametrize("compiler", ["intel"], indirect=True)
def test_intels_loop_vectorizer_is_at_fault(compiler):
    """Once the second assertion fails, the `cpu` extra's runtime no longer needs NO_VECTORIZER for this."""

    def sums(prefix):
        prober, ones = open_device(compiler).prober, np.ones(36, np.float32)
        return set(prober.result(prefix + STRIDED_READ, Launch("run", 1, 1), [6 * ones, ones], 0 * ones))

    assert sums('#define for _Pragma("clang loop vectorize(disable)") for') == {7}
    if has_avx512(compiler):
        assert sums("") == {1}


def test_a_scalar_maximum_is_inverted(compiler):
    x = np.random.default_rng(0).integers(0, 250, 523, np.uint8)
    got = results(compiler, "y = max(x) - (x + 1)", target="portable", x=x)
    np.testing.assert_array_equal(got["y"], x.max() - (x + 1))


def test_the_least_of_a_row_is_found_wherever_it_lies(compiler):
    spec, device = (
        spec_of("x: f32[34]", "least, y = top_k(log(x), k=1, largest=false)"),
        open_device(compiler),
    )
    planner = Planner(spec.graph, replace(device.target(TargetName.PORTABLE), max_work_group=32))
    [kernel] = planner.plan().kernels
    for configuration in kernel.candidates:
        plan = planner.plan({kernel.key: Choice(configuration, "test")})
        workload = Workload(device, plan, ConstantStore(device, spec.load))
        for position, x in enumerate(2 - np.eye(34, dtype=np.float32)):
            binding = workload.bind({"x": x})
            binding.launch()
            assert binding.outputs()["y"] == position, configuration


@pytest.mark.parametrize("compiler", ["intel"], indirect=True)
def test_an_intel_runtime_that_was_loaded_without_the_options_is_warned_of(compiler, monkeypatch, tmp_path):
    """As one that is installed on the system would be."""
    device = open_device(compiler)
    device.target(TargetName.PORTABLE)
    assert not [note for note in device.notes if "miscompiles" in note]
    if not has_avx512(compiler):
        pytest.skip("the faults that are warned of show only with AVX-512")
    monkeypatch.delenv("CL_CONFIG_LLVM_OPTIONS")
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path))
    program = (
        BUILD_ON_INTEL + "import dynfuse; dynfuse.compile(sys.argv[2], device='intel', target='portable')"
    )
    spec = tmp_path / "spec.yaml"
    spec.write_text("{tensors: {x: {shape: [2], dtype: f32}, y: {}}, operators: [y = -x]}")
    command = [sys.executable, "-c", program, "kernel void run() {}", spec]
    warned = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "set CL_CONFIG_LLVM_OPTIONS=-enable-global-analyses=false" in warned
    assert "miscompiles some integer arithmetic" in warned


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's allocator")
@pytest.mark.parametrize("compiler", ["intel"], indirect=True)
def test_intels_compiler_uses_no_freed_memory_with_the_options_that_users_get(compiler, monkeypatch):
    """Once the second assertion fails, the `cpu` extra's runtime no longer needs the option for barriers."""
    # Freed memory is overwritten, so that a use of it crashes every time, and not once in a while.
    monkeypatch.setenv("MALLOC_PERTURB_", "165")
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    command = [sys.executable, "-c", BUILD_ON_INTEL, MANY_BARRIERS]
    assert subprocess.run(command, check=False).returncode == 0
    monkeypatch.delenv("CL_CONFIG_LLVM_OPTIONS")
    crashed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "reduce-cross-barrier-values" in crashed.stderr


def test_a_pair_of_products_is_rounded_and_stored_twice_under_a_guard(compiler):
    """Without CAST_TO_HALF, Intel's compiler never finishes this kernel."""
    tensors = {"x": {}, "w": {}, "y": {}, "copy": {}, "n": {"shape": [], "dtype": "i32", "next": "after"}}
    formulas = ["y = linear(x, w)", "copy = reshape(y, shape=[2, 64])", "after = n + 1", "done = after > 1"]
    spec = {"steps": {"count": 4, "until": "done"}, "tensors": tensors, "operators": formulas}
    inputs = {"x": np.ones((1, 32), "f2"), "w": np.ones((128, 32), "f2")}
    got = dynfuse.compile(spec, device=compiler, target="portable").run(inputs)
    assert got["y"].tolist() == got["copy"].reshape(1, 128).tolist() == [[32] * 128]


@pytest.mark.parametrize(("m", "k", "n"), list(itertools.product([7, 36], [1, 2], [1, 3])))
def test_small_products_with_an_addend(m, k, n, compiler):
    a, b, c = np.full((m, k), 2, "f4"), np.full((k, n), 3, "f4"), np.ones((m, n), "f4")
    assert (results(compiler, "y = a @ b + c", a=a, b=b, c=c)["y"] == 6 * k + 1).all()


def test_a_small_transposed_convolution(compiler):
    spec = spec_of("x: f32[1, 3, 3, 1]; w: f32[1, 3, 3, 2]", "y = conv_transpose2d(x, w, stride=2)")
    got = results(compiler, "y = conv_transpose2d(x, w, stride=2)", x=spec.load("x"), w=spec.load("w"))
    assert_close(got, reference_values(spec), 1e-5)


@pytest.mark.parametrize("negated", ["-x", "x * -1"])
def test_negated_values_survive_a_barrier(negated, placement):
    spec = spec_of("x: f16[8, 3]", f"y = softmax({negated}, axis=0)")
    assert_close(run(spec, placement)[1], reference_values(spec), 1e-2)


def test_zeros_are_not_folded_away(compiler):
    x = np.float32([np.nan, np.inf, -0.0, 1])
    formulas = ["a = x * 0", "b = 0 / x", "c = 1 / (x + 0)"]
    got = results(compiler, *formulas, outputs="a b c", x=x)
    np.testing.assert_array_equal(got["a"], [np.nan, np.nan, 0, 0])
    np.testing.assert_array_equal(got["b"], [np.nan, 0, np.nan, 0])
    np.testing.assert_array_equal(got["c"], [np.nan, 0, np.inf, 1])


def test_64_bit_lanes_are_selected_whole(compiler):
    x, z = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 48))
    got = results(compiler, "y = where(x < z, abs(x), z)", x=x, z=z)
    np.testing.assert_array_equal(got["y"], np.where(x < z, abs(x), z))


@pytest.mark.parametrize("target", [None, "portable"])
def test_a_widened_integer_compares_with_a_constant(target, compiler):
    """The constant may be written, be folded by the compiler, or lie inside a function."""
    wanted = {
        "t < 13": [1, 0, 1, 1],
        "t >= 13": [0, 1, 0, 0],
        "t > t - t": [1, 1, 0, 0],
        "t // 3": [1, 66, -2, 0],
        "cast(t, to=i8)": [3, 127, -5, 0],
    }
    names = [f"y{place}" for place in range(len(wanted))]
    formulas = ["t = cast(x, to=i64)", *map("{} = {}".format, names, wanted)]
    got = results(compiler, *formulas, outputs=" ".join(names), target=target, x=np.int32([3, 200, -5, 0]))
    assert [got[name].tolist() for name in names] == list(wanted.values())


def test_an_update_may_fill_its_whole_axis(compiler):
    x, values = np.zeros(4, "f4"), np.ones(4, "f4")
    got = results(compiler, "y = update(x, values, start, axis=0)", x=x, values=values, start=np.int32(0))
    assert got["y"].tolist() == [1, 1, 1, 1]


def test_64_bit_indices_reach_every_result(compiler):
    a, b = np.ones((31, 48), "f4"), np.ones((48, 31), "f4")
    with wide_indices():
        assert (results(compiler, "y = a @ b", target="portable", a=a, b=b)["y"] == 48).all()


def test_ties_round_to_even_one_at_a_time(compiler):
    """Each is the result of a row, so no vector holds it."""
    z = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 3 * 2**-25, 2**-25, 65519, 65520, -65520, np.nan])
    got = results(compiler, "y = cast(min(z, axis=1), to=f16)", z=np.repeat(z[:, None], 40, axis=1))
    np.testing.assert_array_equal(got["y"], [1, 1 + 2**-9, 2**-23, 0, 65504, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("target", [None, "portable"])
def test_every_f16_converts_both_ways(target, compiler):
    """Each finite value, each tie between two, and the floats beside those. The odd count leaves a tail."""
    halves = np.arange(2**16 + 1).astype(np.uint16).view(np.float16)
    exact = np.append(halves[:0x7C00].astype(np.float32), np.float32(65536))
    ties = (exact[:-1] + exact[1:]) / 2
    floats = np.concatenate(
        [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e30, 1e-40]], dtype="f4"
    )
    floats = np.concatenate([floats, -floats, np.float32([np.inf, -np.inf, np.nan])])
    formulas = ["wide = cast(x, to=f32)", "narrow = cast(z, to=f16)"]
    got = results(compiler, *formulas, outputs="wide narrow", target=target, x=halves, z=floats)
    with np.errstate(all="ignore"):
        for name, wanted in (("wide", halves.astype(np.float32)), ("narrow", floats.astype(np.float16))):
            np.testing.assert_array_equal(got[name], wanted)
            assert (np.signbit(got[name]) == np.signbit(wanted))[~np.isnan(wanted)].all()


@pytest.mark.parametrize("compiler", ["rusticl"], indirect=True)
def test_llvmpipe_gets_no_loop_that_it_would_cut_short(compiler):
    a, b = np.ones((200, 3000), "f4"), np.ones((3000, 200), "f4")
    assert (results(compiler, "y = a @ b", a=a, b=b)["y"] == 3000).all()
    with pytest.raises(dynfuse.DeviceError, match="65,535 turns"):
        results(compiler, "y = a @ b", target="cpu", a=a, b=b)


def test_every_tiling_of_a_ragged_maximum_of_bytes(compiler):
    spec, device = spec_of("x: i8[3, 1031]", "y = x - max(x, axis=1, keepdims=true)"), open_device(compiler)
    # llvmpipe allows these kernels no larger work-groups.
    planner = Planner(spec.graph, replace(device.target(TargetName.PORTABLE), max_work_group=32))
    [kernel] = planner.plan().kernels
    for configuration in kernel.candidates:
        plan = planner.plan({kernel.key: Choice(configuration, "test")})
        assert_close(run_plan(spec, device, plan), reference_values(spec), 0)


def test_an_index_is_inverted_under_a_test_of_its_value(compiler):
    """The shifted load has `(i + 1) % 2` where `i` is 0. Without `without_inversions`, ptxas makes that 0."""
    formulas = [
        "padded = pad(x * x, pads=[[0, 0], [0, 1], [0, 0]])",
        "sums = reshape(x + slice(padded, starts=[1], ends=[3], axes=[1]), shape=[16, 2])",
        "y = max(reshape(transpose(sums, perm=[1, 0]), shape=[16, 2]), axis=1)",
    ]
    spec = spec_of("x: f32[16, 2, 1]", *formulas)
    assert_close(results(compiler, *formulas, x=spec.load("x")), reference_values(spec), 1e-6)


@pytest.mark.parametrize("compiler", ["intel", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_tiled_convolution_reads_whole_channels(compiler):
    """NVIDIA's compiler drops the rounding from `i % 512 / 32 * 256` in a loop that keeps `i` below 512."""
    formula = "y = conv2d(x, w, stride=[2, 1], padding=1, layout=nchw, weight_layout=ohwi)"
    spec, device = spec_of("x: f32[3, 8, 16, 16]; w: f32[8, 2, 1, 8]", formula), open_device(compiler)
    planner = Planner(spec.graph, device.target(TargetName.MMA))
    [kernel] = planner.plan().kernels
    tiling = {"tile_m": 128, "tile_n": 64, "tile_k": 16, "thread_m": 8, "thread_n": 8, "split_k": 1}
    plan = planner.plan({kernel.key: Choice(tiling, "test")})
    assert plan.kernels[0].choice.configuration == tiling
    assert_close(run_plan(spec, device, plan), reference_values(spec), 1e-5)
