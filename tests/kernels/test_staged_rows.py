"""Rows that are not multiples of 16 bytes pass through as much local memory as a tiling has to spare."""

import re
from dataclasses import replace

import pytest

from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import open_device
from dynfuse.target import TargetName
from tests.support.kernels import assert_close, reference_values, run_plan, spec_of

#: What a tiling's work-group keeps for the driver.
RESERVED_BYTES = 2048


@pytest.mark.parametrize("n", [132, 134, 135])
@pytest.mark.parametrize(("room", "pitch"), [(8 * 68 * 4, 68), (8 * 36 * 4, 36), (8 * 32 * 4, 32), (0, None)])
def test_a_stored_tiling_stages_what_it_has_room_for(n, room, pitch, placement):
    if placement["target"] not in ("mma", "wgmma"):
        pytest.skip("it needs tensor cores")
    spec = spec_of(
        f"a: f16[70, 64]; b: f16[{n}, 64]; r: f16[70, {n}]", "y = matmul(a, b, transpose_b=true) + r"
    )
    device = open_device(placement["device"])
    target = device.target(TargetName(placement["target"]))
    (kernel,) = Planner(spec.graph, target).plan().kernels
    stored = next(
        each
        for each in kernel.candidates
        if each["tile_n"] // each["warps_n"] % 64 == 0 and each["split_k"] == 1
    )
    buffers = stored["pipeline_depth"] * (stored["tile_m"] + stored["tile_n"]) * stored["tile_k_bytes"]
    warps = stored["warps_m"] * stored["warps_n"] * max(stored["consumers"], 1)
    small = replace(
        target, local_memory=stored["resident_groups"] * (RESERVED_BYTES + buffers + warps * room)
    )
    plan = Planner(spec.graph, small).plan({kernel.key: Choice(stored, "test")})
    assert not plan.warnings
    assert re.findall(r"line_floats = (\d+),", plan.kernels[0].source) == ([str(pitch)] if pitch else [])
    assert_close(run_plan(spec, device, plan, runs=1), reference_values(spec), 1e-2)
