"""Gives a convolution of 8-bit codes whole chunks of channels, which is how tensor cores are fed.

A photo has 3 channels, and a chunk has 16. So the pixels that a stride steps over become more channels, as in
"space to depth": a 7x7 filter with stride 2 is a 4x4 filter with stride 1, over 2 x 2 x 4 channels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dynfuse.graph import Graph, Number, Operation
from dynfuse.ir.bounded import typical
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, cast
from dynfuse.ir.index import Indices, unflatten
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ops.base import Operator, Result
from dynfuse.ops.convolution import WORTH_PADDING, Convolution
from dynfuse.ops.quantization import Dequantize, Quantize
from dynfuse.ops.sliding import rearranged, rearranged_array
from dynfuse.transforms.editor import Editor, Operand
from dynfuse.transforms.pooled_codes import factors_of, is_a_code, is_only_use

_CHUNK = 16
#: Tiles are copied in pieces of at least so many bytes, and with fewer output channels there are no tiles.
_LEAST_COPY, _LEAST_OUTPUTS = 4, 8


class FoldPixels(Operator):
    """Pads an image with `fill`, and makes each block of pixels one pixel. A filter is an image too.

    With `scale`, it makes the codes as well, from floats. Their zero point is `fill`.
    """

    name = "fold_pixels"
    operands = ("x", "fill", "scale?")

    #: The layout of `x` and of the result, and the same with the channels last.
    orders: tuple[str, str]
    #: Along each spatial axis: the padding before the image, the side of a block, and the blocks.
    before: Shape
    block: Shape
    counts: Shape
    #: The result's channels.
    depth: int
    to: CodeFormat

    def infer(self, x: Tensor, *factors: Tensor) -> Result:
        return Result(rearranged(self._stored_shape(x.shape), *self.orders[::-1]), self.to.dtype)

    def reference(self, x: Array, fill: Array, scale: Array | None = None) -> Array:
        x = x if scale is None else Quantize(to=self.to).reference(x, scale, fill)
        image, *pixel, channel = np.indices(self._stored_shape(x.shape))
        at = self._source(image, pixel, np.unravel_index(channel, self._parts))
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(at, x.shape, strict=True)], 0)
        values = x.flat[np.ravel_multi_index(at, x.shape, mode="clip")]
        return rearranged_array(np.where(inside, values, fill.flat[image % fill.size]), *self.orders[::-1])

    def lower(self, build: NodeBuilder, x: Tensor, fill: Tensor, scale: Tensor | None = None) -> Tensor:
        dtype = self.to.dtype

        def element(at: Indices) -> Expr:
            image, *pixel, channel = at
            source = self._source(image, pixel, unflatten(channel, self._parts))
            zero = cast(fill.at(unflatten(image % fill.size, fill.shape)), dtype)
            if not scale:
                return x.padded_at(source, zero)
            value, step = x.padded_at(source, 0), scale.at([0] * len(scale.shape))
            return self.to.quantized(cast(value, DType.F32), cast(step, DType.F32), zero)

        stored = build.map(self._stored_shape(x.shape), dtype, element)
        build.materialized.add(stored)
        return build.map(self.infer(x).shape, dtype, lambda at: stored.at(rearranged(at, *self.orders)))

    @property
    def _parts(self) -> Shape:
        """Of a channel of the result: a place in the block, and a channel of `x` or of its padding."""
        return *self.block, self.depth // math.prod(self.block)

    def _stored_shape(self, x: Shape) -> Shape:
        return rearranged(x, *self.orders)[0], *self.counts, self.depth

    def _source(self, image: Any, pixel: Sequence[Any], parts: Sequence[Any]) -> tuple[Any, ...]:
        axes = zip(pixel, self.block, parts, self.before, strict=False)
        spatial = (index * side + within - before for index, side, within, before in axes)
        return rearranged((image, *spatial, parts[-1]), *self.orders[::-1])


def with_codes_in_chunks(graph: Graph) -> Graph:
    editor = Editor(graph)
    writers: dict[Operand, Operation] = {each.outputs[0]: each for each in graph.operations}
    for layer in editor.run_stage:
        image, filters = map(writers.get, (*layer.inputs, None, None)[:2])
        if isinstance(conv := layer.operator, Convolution) and image and filters and not layer.sizes:
            x, w = map(editor.tensor, layer.inputs[:2])
            outputs_axis = conv.layouts[1][0].index("o")
            is_padded = _can_be_padded(editor, image) and _can_be_padded(editor, filters, outputs_axis)
            if is_padded and _repays_folding(conv, x, w):
                editor.substitute(layer, _folded(editor, layer, conv, image, filters))
    return editor.finish()


def _can_be_padded(editor: Editor, widening: Operation, axis: int | None = None) -> bool:
    """Whether it dequantises integer codes, of which one stands for 0. Its factors may vary along `axis`."""
    operator = widening.operator
    if not isinstance(operator, Dequantize) or operator.format != "int" or len(widening.inputs) > 3:
        return False
    codes, scale = map(editor.tensor, widening.inputs[:2])
    is_along_axis = not operator.group and operator.axis % len(codes.shape) == axis
    has_a_zero = all(is_a_code(editor, zero, codes.dtype) for zero in widening.inputs[2:])
    return codes.dtype.itemsize == 1 and has_a_zero and (scale.size == 1 or is_along_axis)


def _repays_folding(conv: Convolution, x: Tensor, w: Tensor) -> bool:
    if conv.groups != 1 or conv.method == "direct" or is_symbolic((*x.shape[1:], *w.shape)):
        return False
    outputs, *taps = rearranged(w.shape, *conv.layouts[1])
    gathered = typical(x.shape[0]) * math.prod([*(slide.count for slide in conv.slides(x, w)), *taps])
    return taps[-1] % _LEAST_COPY > 0 and outputs >= _LEAST_OUTPUTS and gathered >= WORTH_PADDING


def _folded(
    editor: Editor, layer: Operation, conv: Convolution, image: Operation, filters: Operation
) -> list[Operation]:
    x, w = map(editor.tensor, layer.inputs[:2])
    slides, channels = conv.slides(x, w), x.shape[conv.channel_axis]

    def taps(block: Shape) -> Shape:
        """The filter's sides, and the padded channels of a block."""
        pixels = math.prod(block)
        kernel = (-(-slide.kernel // side) for slide, side in zip(slides, block, strict=True))
        return *kernel, math.lcm(pixels, _CHUNK) * math.ceil(pixels * channels / math.lcm(pixels, _CHUNK))

    blocks = (1,) * len(slides), tuple(slide.stride if slide.dilation == 1 else 1 for slide in slides)
    block = min(blocks, key=lambda each: math.prod(taps(each)))
    *kernel, depth = taps(block)
    strides = tuple(slide.stride // side for slide, side in zip(slides, block, strict=True))
    extents = [
        (slide.count - 1) * stride + (side - 1) * slide.dilation + 1
        for slide, stride, side in zip(slides, strides, kernel, strict=True)
    ]
    fold = partial(FoldPixels, block=block, depth=depth)
    of_image = partial(fold, orders=conv.layouts[0], before=[each.before for each in slides], counts=extents)
    of_filters = partial(fold, orders=conv.layouts[1], before=[0] * len(slides), counts=kernel)
    steps = _folded_operand(editor, image, of_image), _folded_operand(editor, filters, of_filters)
    dense = conv.model_copy(update={"stride": strides, "padding": (0,)})
    inputs = (*(name for name, _ in steps), *layer.inputs[2:])
    return [*(each for _, own in steps for each in own), replace(layer, operator=dense, inputs=inputs)]


def _folded_operand(
    editor: Editor, widening: Operation, fold: Callable[..., FoldPixels]
) -> tuple[str, list[Operation]]:
    """Its values, and the operations that the run stage needs for them."""
    codes, *factors = widening.inputs
    operator = fold(to=CodeFormat(editor.tensor(codes).dtype))
    fill = factors[1] if factors[1:] else Number(0, DType.I64)
    if all(map(editor.is_constant, widening.inputs)):
        prepared = editor.prepare(widening, "folded", operator, codes, fill)
        return editor.prepare(widening, "values", widening.operator, *prepared, *factors)[0], []
    if (source := editor.writer(codes)) and _makes_codes_for(editor, source, widening):
        folded = editor.derive(source, "folded", operator, source.inputs[0], fill, factors[0])
    else:
        folded = editor.derive(widening, "folded", operator, codes, fill)
    values = editor.derive(widening, "values", widening.operator, *folded.outputs, *factors)
    return values.outputs[0], [folded, values]


def _makes_codes_for(editor: Editor, source: Operation, widening: Operation) -> bool:
    """Whether it is a `quantize` to integers, with the same single scale and zero point."""
    makes_integers = isinstance(source.operator, Quantize) and not source.operator.to.is_float
    is_alike = factors_of(source) == factors_of(widening) and editor.tensor(widening.inputs[1]).size == 1
    return makes_integers and is_alike and is_only_use(editor, widening)
