"""Causes of slowness that show in a plan alone are absent from the survey's programs, at their full size."""

import math
from collections import defaultdict

import pytest
import torch

from benchmarks.rows.survey.suites import Suite
from dynfuse.graph import Stage
from dynfuse.kernels.code import FamilyName
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.types import LANE
from dynfuse.kernels.emit.writer import Writer
from dynfuse.plan import Planner
from dynfuse.plan.model import Arithmetic
from dynfuse.target import TargetName, typical_target
from dynfuse.torch.segments import instance

H100 = typical_target(TargetName.WGMMA)
LARGE_BYTES = 32 << 20
SECTOR_BYTES = 32


class Traced(BaseException):
    """It passes through PyTorch, and ends a call before anything runs."""


def graph_of(program, monkeypatch):
    def stop(_, spec, *__):
        raise Traced(spec.graph)

    monkeypatch.setattr(instance, "Caller", stop)
    monkeypatch.setattr(torch, "randn", torch.empty)  # Its memory is never touched.
    model, inputs = program.build("cpu")
    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(Traced) as traced:
        torch.compile(model, backend="dynfuse", dynamic=False, options={"device": "cpu"})(*inputs)
    return traced.value.args[0]


def watch_strided_vectors(monkeypatch):
    """By a kernel's source, the bytes of the tensors of which each lane of a vector reads another sector."""
    by_writer, by_source = defaultdict(list), {}
    bits, finish = Block.bits, Writer.finish

    def watched_bits(block, load):
        if abs(load.offset.stride(LANE) or 0) * load.tensor.dtype.itemsize >= SECTOR_BYTES:
            by_writer[block.writer].append(load.tensor.nbytes)
        return bits(block, load)

    def watched_finish(writer, *arguments, **named):
        code = finish(writer, *arguments, **named)
        by_source[code.source] = by_writer[writer]
        return code

    monkeypatch.setattr(Block, "bits", watched_bits)
    monkeypatch.setattr(Writer, "finish", watched_finish)
    return by_source


@pytest.mark.parametrize("seed", range(3000, 3024))
def test_no_large_kernel_has_a_known_cliff(seed, monkeypatch):
    program, strided = Suite.LAYERS.draw(seed), watch_strided_vectors(monkeypatch)
    plan = Planner(graph_of(program, monkeypatch), H100).plan()
    large = [each for each in plan.stage_kernels(Stage.RUN) if each.bytes_moved >= LARGE_BYTES]
    assert large
    for kernel in large:
        tiling, context = kernel.choice.configuration, f"{kernel.schedule} in {program}"
        assert max(each.groups for each in kernel.launches) >= 0.9 * H100.compute_units, context
        if "direct" in kernel.schedule.details:  # It gathers channels, but a warp's pixels are adjacent.
            results = math.prod(tiling[f"tile_{axis}"] for axis in ("images", "depth", "height", "width"))
            assert 2 * results > 16 * tiling["mmas_m"] * tiling["warps"], context
        else:
            assert max(strided[kernel.source], default=0) < kernel.bytes_moved / 4, context
        multiplies = kernel.schedule.family in (FamilyName.CONTRACTION, FamilyName.WINDOW)
        if multiplies and kernel.flops > 40 * kernel.bytes_moved and program.dtype is not torch.float32:
            assert kernel.arithmetic is Arithmetic.TENSOR_HALF, context
