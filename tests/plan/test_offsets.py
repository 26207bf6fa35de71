"""Layers that read their own part of one tensor share their kernels."""

import pytest

from dynfuse.graph import Stage
from tests.support.kernels import assert_close, reference_values, run, spec_of

TENSORS = "h0: f16[ROWS, 32]; past: f16[6, 1, 2, 9, 16]; const w: f16[6, 32, 32]; const b: f16[200]"


@pytest.mark.parametrize("rows", [1, 20])
def test_constant_offsets_make_no_copies(rows, placement):
    layers = (
        f"q{i} = reshape(tanh(h{i} @ w[{i}] + b[{8 + 32 * (5 - i)}:][:32]), shape=[1, 2, -1, 16])\n"
        f"h{i + 1} = reshape(attention(q{i}, past[{i}], past[{5 - i}]), shape=[-1, 32])"
        for i in range(6)
    )
    spec = spec_of(TENSORS.replace("ROWS", str(rows)), *"\n".join(layers).splitlines(), "y = h6 * 2")
    plan, outputs = run(spec, placement)
    assert_close(outputs, reference_values(spec), 1e-2)
    # The first layer reads an input, and the last has an epilogue.
    assert len({kernel.source for kernel in plan.stage_kernels(Stage.RUN)}) <= 4
    assert len({kernel.source for kernel in plan.stage_kernels(Stage.PREPARE)}) <= 3
