"""What the families have in common that take a contraction's A as an image, and not as a matrix."""

from functools import cached_property

from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import loads
from dynfuse.kernels.contraction.common import ContractionFamily
from dynfuse.kernels.contraction.sliding_input import SlidingInput
from dynfuse.kernels.emit.lanes import first_step
from dynfuse.kernels.emit.operands import width_along_m
from dynfuse.kernels.family import TilingT


class ConvolutionFamily(ContractionFamily[TilingT]):
    @cached_property
    def _sliding(self) -> SlidingInput | None:
        return SlidingInput.of(self.a)

    @property
    def input(self) -> SlidingInput:
        assert self._sliding
        return self._sliding

    @cached_property
    def reads_planes(self) -> bool:
        """Whether the input's memory runs along its pixels, as NCHW does, and not along its channels."""
        source = max(loads(self.input.image), key=lambda load: typical(load.tensor.size), default=None)
        return source is not None and abs(first_step(source.offset, "channel")) != 1

    @cached_property
    def writes_planes(self) -> bool:
        return width_along_m(self.group) > 0
