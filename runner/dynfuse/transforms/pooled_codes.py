"""Lets a max pool compare integer codes, and drops a `quantize` of values that have just been its codes."""

from dataclasses import replace

from dynfuse.graph import Graph, Number, Operation
from dynfuse.ir.dtypes import DType
from dynfuse.ops.logic import BitwiseXor, Lt, Where
from dynfuse.ops.pooling import MaxPooling
from dynfuse.ops.quantization import Dequantize, Quantize
from dynfuse.ops.views import Reshape
from dynfuse.transforms.editor import Editor, Operand, absorbing


def with_codes_pooled(graph: Graph) -> Graph:
    """The greatest value has the greatest code. If the scale is negative, that holds for inverted codes."""
    editor = Editor(graph)
    for pool in editor.run_stage:
        # A dilated window may hold only padding, and no code stands for its result.
        if not (isinstance(pool.operator, MaxPooling) and max(pool.operator.dilation) == 1):
            continue
        if not (widening := _of_one_scale(editor, pool.inputs[0])):
            continue
        codes, scale, *_ = widening.inputs
        if isinstance(scale, Number) and not scale.value < 0:
            steps = [editor.derive(pool, "codes", pool.operator, codes)]
        elif not is_only_use(editor, widening):
            continue  # No kernel would invert them in passing.
        else:
            mask = _inverting_mask(editor, pool, scale, editor.tensor(codes).dtype)
            steps = [editor.derive(pool, "ordered", BitwiseXor(), codes, mask)]
            steps.append(editor.derive(pool, "greatest", pool.operator, *steps[-1].outputs))
            steps.append(editor.derive(pool, "codes", BitwiseXor(), *steps[-1].outputs, mask))
        inputs = (*steps[-1].outputs, *widening.inputs[1:])
        widened = absorbing(replace(pool, operator=widening.operator, inputs=inputs), [widening])
        editor.substitute(pool, [*steps, widened])
    return editor.finish()


def without_requantization(graph: Graph) -> Graph:
    editor = Editor(graph)
    for last in editor.run_stage:
        narrowing = _of_one_scale(editor, last.outputs[0]) and editor.writer(last.inputs[0])
        if (
            narrowing
            and isinstance(narrowing.operator, Quantize)
            and (first := _of_one_scale(editor, narrowing.inputs[0]))
            and factors_of(first) == factors_of(narrowing) == factors_of(last)
            and narrowing.operator.to.value == editor.tensor(first.inputs[0]).dtype.value
            and all(is_a_code(editor, zero, narrowing.operator.to.dtype) for zero in last.inputs[2:])
        ):
            shortened = replace(last, inputs=first.inputs)
            editor.substitute(last, [absorbing(shortened, [first, narrowing])])
    return editor.finish()


def _of_one_scale(editor: Editor, value: Operand) -> Operation | None:
    """The `dequantize` that writes `value`, if all its 8-bit integers have the same scale and zero point."""
    found = editor.writer(value)
    if not (found and isinstance(found.operator, Dequantize) and found.operator.format == "int"):
        return None
    codes, *factors = (editor.tensor(each) for each in found.inputs if each is not None)
    is_plain = len(found.inputs) <= 3 and all(each.size == 1 for each in factors) and not found.sizes
    return found if is_plain and codes.dtype.itemsize == 1 else None


def is_only_use(editor: Editor, widening: Operation) -> bool:
    """Whether a `quantize` makes codes for this `dequantize` alone, whose values have one reader."""
    source = editor.writer(widening.inputs[0])
    if not (source and isinstance(source.operator, Quantize)):
        return False
    results = (*source.outputs, *widening.outputs)
    return all(len(editor.readers(each)) == 1 and not editor.is_stored(each) for each in results)


def factors_of(operation: Operation) -> list[str | float | None]:
    """Its scale and any zero point, with numbers compared by their values alone."""
    return [each.value if isinstance(each, Number) else each for each in operation.inputs[1:]]


def is_a_code(editor: Editor, zero: Operand, dtype: DType) -> bool:
    if isinstance(zero, Number):
        return dtype.lowest <= zero.value <= dtype.highest and zero.value == int(zero.value)
    return editor.tensor(zero).dtype is dtype


def _inverting_mask(editor: Editor, pool: Operation, scale: Operand, dtype: DType) -> str:
    """All ones if the scale is negative, and otherwise 0."""
    (single,) = editor.prepare(pool, "scale", Reshape(shape=()), scale)
    (is_negative,) = editor.prepare(pool, "sign", Lt(), single, Number(0, editor.tensor(scale).dtype))
    ones = Number(dtype.highest if dtype.is_unsigned else -1, dtype)
    return editor.prepare(pool, "mask", Where(), is_negative, ones, Number(0, dtype))[0]
