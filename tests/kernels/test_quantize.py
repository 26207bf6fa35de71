"""`quantize` gives the reference's codes, however a target divides and converts."""

import numpy as np
import pytest

from dynfuse import reference
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
from tests.support.kernels import run_kernels, spec_of

CODES = {
    "u8": "quantize(x, s, axis=0, to=u8)",
    "i8": "quantize(x, s, axis=0)",
    "least_zero": "quantize(x, s, -128, axis=0)",
    "odd_zero": "quantize(x, s, 77, axis=0, to=u8)",
    "rectified": "quantize(relu(x), s, -3, axis=0)",
    "own_zeros": "quantize(x, s, z, axis=0)",
    "e4m3": "quantize(x, s, axis=0, to=e4m3)",
    "e5m2": "quantize(x, s, axis=0, to=e5m2)",
}
F32 = np.finfo(np.float32)
CORNERS = [
    0,
    F32.smallest_subnormal,
    1e-40,
    F32.tiny,
    1e-30,
    0.3,
    1,
    3,
    1e30,
    2.0**127,
    F32.max,
    np.inf,
    np.nan,
]


def assert_same_results(spec, arrays, placement):
    device = open_device(placement["device"])
    plan = Planner(spec.graph, device.target(TargetName(placement["target"]))).plan()
    binding = Workload(device, plan, ConstantStore(device, arrays.get)).bind(arrays)
    binding.launch()
    got = binding.outputs()
    for name, wanted in reference.evaluate(spec.graph, arrays).items():
        np.testing.assert_array_equal(got[name], wanted, err_msg=name)


def hard_scales():
    """A quotient is nearest to where a tie begins if the scale's significand is near a multiple of 2**16."""
    significands = np.arange(128, 256)[:, None] * 2**16 + np.array([-3, -2, -1, 0, 1, 2, 3, 2**16 - 1])
    exponents = np.resize([-149, -130, -60, -31, -23, 20, 95], significands.shape)
    return np.ldexp(significands * np.resize([1, 1, -1], significands.shape), exponents).ravel()


def test_codes_are_exact_beside_every_tie_and_at_the_ends_of_f32(placement):
    corners = np.array([*CORNERS, *-np.array(CORNERS)], np.float32)
    s = np.concatenate([hard_scales(), corners], dtype=np.float32)
    ties = np.concatenate(
        [np.arange(-256, 256) + 0.5, np.ldexp(np.arange(1, 33), [[-17], [-10], [11]]).ravel()]
    )
    with np.errstate(all="ignore"):
        near = (s[:, None] * ties).astype(np.float32)
        around = [np.nextafter(near, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.hstack([near, *around, np.tile(np.resize(corners, 32), (len(s), 1))])
    spec = spec_of(
        f"x: f32{list(x.shape)}; s: f32[{len(s)}]; z: i8[{len(s)}]",
        *(f"codes_{name} = {formula}" for name, formula in CODES.items()),
        outputs=" ".join(f"codes_{name}" for name in CODES),
    )
    assert_same_results(spec, {"x": x, "s": s, "z": np.arange(len(s)).astype(np.int8)}, placement)


def test_every_code_is_read_rightly(placement):
    formulas = {
        "unsigned": "dequantize(u, 0.5, 3)",
        "signed": "dequantize(i, 0.5)",
        "precise": "dequantize(u, 2.0, format=e4m3)",
        "wide": "dequantize(i, 2.0, format=e5m2)",
    }
    spec = spec_of("u: u8[256]; i: i8[256]", *map(" = ".join, formulas.items()), outputs=" ".join(formulas))
    assert_same_results(spec, {"u": np.arange(256).astype("u1"), "i": np.arange(256).astype("i1")}, placement)


@pytest.mark.parametrize(
    ("target", "formula", "instruction", "is_used"),
    [
        ("mma", "quantize(x, s)", "cvt.pack.sat.s8", True),
        ("wgmma", "quantize(x, s, to=e4m3)", "cvt.rn.satfinite.e4m3x2", True),
        ("wgmma", "dequantize(q, s, format=e5m2)", "cvt.rn.f16x2.e5m2x2", True),
        ("mma", "quantize(x, s, to=e4m3)", "e4m3x2", False),
        ("mma", "quantize(relu(x), s, to=u8)", "max.NaN", False),
    ],
)
def test_a_card_uses_the_conversions_that_it_has(target, formula, instruction, is_used):
    (kernel,) = run_kernels(spec_of("x: f16[4096]; q: u8[4096]; s: f32[]", f"y = {formula}"), target)
    assert (instruction in kernel.source) == is_used
