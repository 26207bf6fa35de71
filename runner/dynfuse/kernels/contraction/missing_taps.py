"""Some phases of a strided transposed convolution lack some taps. Those parts of K are all zeros."""

import itertools
import statistics
from dataclasses import dataclass
from functools import cached_property, reduce

from dynfuse.ir.expr import FALSE, Expr, run_time_sizes
from dynfuse.ir.index import as_index, substitute, variable
from dynfuse.kernels.contraction.sliding_input import nonzero_tests
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.writer import Writer

#: A main loop tests every tap to find each K tile, and with more taps few are missing.
_MOST_TAPS = 16
#: Groups repeat the phases, so this many batches stand for all.
_SAMPLED_BATCHES = 64


@dataclass(frozen=True)
class MissingTaps:
    batches: int
    taps: int
    channels: int
    #: Over `batch` and `tap`.
    has_tap: Expr

    @classmethod
    def of(cls, operand: Operand) -> "MissingTaps | None":
        if not operand.k_axes or run_time_sizes(operand.k, operand.batches):
            return None
        _, channels = operand.k_axes[-1]
        taps = operand.k // channels
        k = variable("tap", taps) * channels + variable("channel", channels)
        tests = nonzero_tests(substitute(operand.body, {"k": k}))
        own = [test for test in tests if test.variables == {"batch", "tap"} and not run_time_sizes(test)]
        is_worthwhile = own and taps <= _MOST_TAPS
        return cls(operand.batches, taps, channels, reduce(Expr.__and__, own)) if is_worthwhile else None

    @cached_property
    def density(self) -> float:
        """The share of the taps that are there."""
        pairs = itertools.product(range(min(self.batches, _SAMPLED_BATCHES)), range(self.taps))
        values = ({"batch": as_index(batch), "tap": as_index(tap)} for batch, tap in pairs)
        return statistics.fmean(substitute(self.has_tap, each) is not FALSE for each in values)

    def write(self, writer: Writer, tile_k: int) -> dict[str, int]:
        """The hook `has_tap(batch, tap)` and the template's defines, unless K tiles straddle taps."""
        if self.channels % tile_k:
            return {}
        block = Block(writer)
        block.add(f"return {block.value(self.has_tap)};")
        writer.hook("has_tap", ["batch", "tap"], block.take(), returns="bool")
        return {"TAPS": self.taps, "TAP_K_TILES": self.channels // tile_k}
