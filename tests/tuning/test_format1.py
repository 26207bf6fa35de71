"""The keys that format 1 had last, at commit 49c0cd6. tests/release has the files of earlier releases."""

import pytest

from dynfuse.plan import Planner
from dynfuse.plan.model import Choice, Origin
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import pinned_choices
from tests.support.kernels import spec_of

PRODUCT = {"tile_m": 128, "tile_n": 128, "warps_m": 2, "warps_n": 2, "tile_k_bytes": 32, "pipeline_depth": 1}
FLAGS = dict.fromkeys(["overlaps_mma", "is_persistent", "copies_through_l1", "consumers", "repacks"], 0)
#: By the kernel's name: its key, and a tiling that is not its default.
STORED = {
    "#offset0=3": ("4cdeec289e546a26", {"width": 1, "threads": 128, "vectors_per_thread": 2}),
    "w#packed": ("ed89ae05e573f432", {"tile": 32, "threads": 256}),
    "y": ("02db91dc1f3e4038", {"threads_per_row": 8, "rows_per_group": 8, "splits": 1}),
    "z": ("4165355544cc71fa", PRODUCT | FLAGS | {"split_k": 1, "resident_groups": 1}),
    **{
        f"o{layer}": ("1d9173ec674c1723", {"threads_per_row": 16, "rows_per_group": 4, "splits": 1})
        for layer in range(4)
    },
}


def test_entries_reach_kernels_that_pack_or_share_offsets():
    spec = spec_of(
        "x: f16[64, 48]; const w: f16[3, 50]; past: f32[4, 8, 64]; v: f16[64, 3]",
        "y = l2_norm(x, axis=1)",
        "z = v @ w",
        *(f"o{layer} = softmax(past[{layer}])" for layer in range(4)),
        outputs="y z o0 o1 o2 o3",
    )
    planner = Planner(spec.graph, typical_target(TargetName.MMA))
    stored = {key: Choice(tiling, Origin.LOCK) for key, tiling in STORED.values()}
    plan = planner.plan(pinned_choices(planner, stored))
    assert {each.name: each.choice for each in plan.kernels} == {
        name: stored[key] for name, (key, _) in STORED.items()
    }


@pytest.mark.parametrize(
    ("formula", "key"),
    [
        ("y = x * dequantize(q, 2, format=e4m3)", "6c2b92cf4bff0d1f"),
        ("y = x * dequantize(q, 2, format=e5m2)", "c8a22e9179dd87a6"),
        ("y = pad(small + 1, pads=[[1, 1], [2, 2]]) * 3", "a10eac22cc11f6f8"),
    ],
)
def test_entries_reach_kernels_with_8_bit_floats_or_a_padded_prologue(formula, key):
    spec = spec_of("x: f32[64, 48]; q: u8[64, 48]; small: f32[6, 30]", formula)
    planner = Planner(spec.graph, typical_target(TargetName.PORTABLE))
    choice = Choice(planner.plan().kernels[0].candidates[-1], Origin.LOCK)
    (kernel,) = planner.plan(pinned_choices(planner, {key: choice})).kernels
    assert kernel.choice == choice
