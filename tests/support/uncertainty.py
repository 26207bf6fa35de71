"""How far a correct kernel may stray from the reference, worked out for each element of each tensor.

A tensor is exact if every legal way to compute it gives the same values. Otherwise it has shadows: copies
that were computed with random errors, of the size of each rounding that may happen on the way. Their spread
is the tolerance, so it is zero wherever it can be, and never a constant that a test could loosen.
"""

from dataclasses import dataclass, replace

import numpy as np

from dynfuse.graph import Number
from dynfuse.ir.dtypes import DType
from dynfuse.ops import as_tuple


def names(text):
    return frozenset(text.split())


_VIEWS = names(
    "reshape transpose broadcast concat split slice pad gather identity where cast "
    "tile trilu depth_to_space space_to_depth gather_elements gather_nd scatter_none update "
    "stack squeeze roll full stop_gradient"
)
_CORRECTLY_ROUNDED = names(
    "add sub mul div sqrt neg abs minimum maximum relu clamp max min max_pool1d max_pool2d max_pool3d "
    "scatter_max scatter_min random_uniform dequantize"
)
_STEPS = names("floor ceil round sign sort top_k quantized")
_SUMS = names(
    "sum cumsum matmul linear gather_linear gemm einsum conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d scatter_add conv_weight_gradient"
)
#: These round or approximate at the precision of a storage type inside.
_COARSE = names("attention attention_backward gelu gelu_backward")
#: These may read a tensor that is not exact, if its errors are far too small to change what they choose.
_SELECTIONS = names("sort top_k argmax argmin")
#: Likewise, these may tell on which side of a kink it lies, as gradients do.
_COMPARISONS = names("lt le gt ge eq sign argmax_pool")
_EXTREMES = names("max min max_pool1d max_pool2d max_pool3d")
#: Otherwise, only these may.
_CONTINUOUS = (_VIEWS | _CORRECTLY_ROUNDED | _SUMS | _COARSE) | names(
    "exp log rsqrt reciprocal sin cos tanh erf leaky_relu sigmoid silu softplus hard_swish "
    "mean prod softmax layer_norm rms_norm group_norm avg_pool1d avg_pool2d avg_pool3d resize "
    "batch_norm batch_norm_training instance_norm rotary_embedding log2 log10 pow expm1 log1p sinh cosh atan "
    "prelu elu selu celu softsign mish hard_sigmoid var std l1_norm sum_square l2_norm logsumexp "
    "dropout cumprod unpool resize_gradient cross_entropy"
)

_SHADOWS = 8
_ROUNDING = {DType.F16: 2**-12, DType.BF16: 2**-9, DType.F32: 2**-21, DType.F64: 2**-46}
#: Tensor cores keep about 14 bits of a sum of products of 8-bit floats.
_NARROW_SUMS = 2**-14
#: Well inside f16's range, so that no legal rounding overflows.
_LARGEST = 2e4
_SMALLEST = 1e-30


class UnpredictableError(Exception):
    """Correct kernels could give very different results, so there is nothing to compare."""


@dataclass(frozen=True)
class Value:
    #: Floats are held in f64.
    array: np.ndarray
    dtype: DType
    shadows: tuple = ()
    #: Whether it is a view of dequantised 8-bit floats.
    is_fp8: bool = False

    @classmethod
    def of(cls, array, dtype):
        return cls(np.asarray(array, np.float64 if dtype.is_float else dtype.numpy), dtype)

    def read(self, random):
        """As each shadow of a reader sees it: with or without the rounding of its storage type."""
        if not self.shadows or not self.dtype.is_half:
            return self.shadows or (self.array,) * _SHADOWS
        floor = 2**-14 if self.dtype is DType.F16 else 0
        size = _ROUNDING[self.dtype] * (_finite(self.array) + floor * (self.array != 0))
        # Real rounding errors need not cancel in a long sum, as random ones do, so one shadow has those.
        rounded = np.asarray(self.shadows[0].astype(self.dtype.numpy), np.float64)
        return rounded, *(_shaken(shadow, size, random) for shadow in self.shadows[1:])

    def tolerance(self, random):
        if not self.shadows:
            return 0
        with np.errstate(invalid="ignore"):
            spread = np.max([_finite(shadow - self.array) for shadow in self.read(random)], axis=0)
        return 6 * spread + 2 * _typical(spread) + 4 * _ROUNDING[self.dtype] * _finite(self.array)


#: An optional input that is left out.
_SKIPPED = Value(None, DType.BOOL)


def _kind(operator):
    """Its name, or for a scatter what it does."""
    return f"scatter_{operator.reduce}" if operator.name.startswith("scatter_") else operator.name


def results_of(graph, operation, values, random):
    """By name, given the values of the tensors that it reads."""

    def operand(given):
        if isinstance(given, Number):
            return Value.of(np.array(given.value, given.dtype.computed.numpy), given.dtype)
        return _SKIPPED if given is None else values[given]

    dtypes = [graph.tensors[name].dtype for name in operation.outputs]
    operator, inputs = operation.operator, list(map(operand, operation.inputs))
    if operator.name in _COMPARISONS and any(each.shadows for each in inputs):
        with np.errstate(all="ignore"):
            _require_same_side(graph, operation, operand, random)
        inputs = [Value(each.array, each.dtype) for each in inputs]
    is_fp8 = operator.name == "dequantize" and operator.format in ("e4m3", "e5m2")
    is_fp8 |= _kind(operator) in _VIEWS and any(each.is_fp8 for each in inputs)
    results = (replace(each, is_fp8=is_fp8) for each in _results(operator, inputs, dtypes, random))
    return dict(zip(operation.outputs, results, strict=True))


def _has_narrow_sums(operator, inputs):
    return _kind(operator) in _SUMS and sum(each.is_fp8 for each in inputs) > 1


def _require_same_side(graph, operation, operand, random):
    writers = {name: each for each in graph.operations for name in each.outputs}

    def behind(name, *passed):
        while (writer := writers.get(name)) and writer.operator.name in passed:
            name = writer.inputs[0]
        return name

    # The zeros of a relu hide how near to its kink they were.
    first = behind(operation.inputs[0], *["relu"] * (operation.operator.name == "le"))
    inputs, compare = [operand(each) for each in (first, *operation.inputs[1:])], operation.operator.reference
    extreme = writers.get(behind(operation.inputs[-1], "reshape", "cast"))
    if extreme and extreme.operator.name in _EXTREMES and extreme.inputs[0] == behind(first, "cast"):
        # An extreme has the very error of the element that it was chosen from.
        choose, shape = extreme.operator.reference, inputs.pop().array.shape

        def compare(x):
            return operation.operator.reference(x, choose(x).reshape(shape))

    elif operation.operator.name == "eq":
        compare = np.greater  # Values that never meet exactly may still cross.
    wanted = compare(*(each.array for each in inputs))
    for strayed in zip(*(_strayed(each, random) for each in inputs), strict=True):
        if not _same(compare(*strayed), wanted):
            raise UnpredictableError


def _strayed(x, random):
    """Copies whose errors are far greater than any that can happen."""
    for shadow in x.read(random):
        for gain in (16, -16):
            yield np.where(np.isfinite(x.array), x.array + gain * (shadow - x.array), x.array)


def _results(operator, inputs, dtypes, random):
    with np.errstate(all="ignore"):
        arrays = _evaluated(operator, [each.array for each in inputs], dtypes)
        if any(each.shadows for each in inputs):
            if _kind(operator) in _SELECTIONS:
                _require_same_positions(operator, inputs[0], arrays[-1], random)
            elif _kind(operator) not in _CONTINUOUS or not all(dtype.is_float for dtype in dtypes):
                raise UnpredictableError
        elif not all(map(_same, arrays, _evaluated(operator, map(_with_zeros_negated, inputs), dtypes))):
            raise UnpredictableError  # Sums and maxima leave the sign of a zero open.
        floats = [array for array, dtype in zip(arrays, dtypes, strict=True) if dtype.is_float]
        if any(_finite(array).max(initial=0) > _LARGEST for array in floats):
            raise UnpredictableError
        if not floats or _is_exact(operator, inputs, arrays, dtypes):
            return list(map(Value, arrays, dtypes))
        shadows = [[array] * _SHADOWS for array in arrays]
        if any(each.shadows for each in inputs):
            readings = zip(*(each.read(random) for each in inputs), strict=True)
            shadows = zip(*(_evaluated(operator, reading, dtypes) for reading in readings), strict=True)
        return [
            _uncertain(array, dtype, own, _error(operator, inputs, array, dtype), random)
            if dtype.is_float
            else Value(array, dtype)
            for array, dtype, own in zip(arrays, dtypes, shadows, strict=True)
        ]


def _require_same_positions(operator, x, positions, random):
    for strayed in _strayed(x, random):
        if not _same(as_tuple(operator.reference(strayed))[-1], positions):
            raise UnpredictableError


def _evaluated(operator, arrays, dtypes):
    results = zip(as_tuple(operator.reference(*arrays)), dtypes, strict=True)
    return [Value.of(np.asarray(array).astype(dtype.computed.numpy), dtype).array for array, dtype in results]


def _is_exact(operator, inputs, arrays, dtypes):
    if any(each.shadows for each in inputs) or _has_narrow_sums(operator, inputs):
        return False
    for array, dtype in zip(arrays, dtypes, strict=True):
        is_subnormal = (array != 0) & (abs(array) < _SMALLEST) if dtype.is_float else False
        if np.any(is_subnormal) or not _same(array, array.astype(dtype.numpy).astype(array.dtype)):
            return False
    if _kind(operator) in _SUMS:
        # Multiples of 1/16 give products and partial sums that f32 holds, in any order.
        on_grid = all(np.all(_finite(each.array) % (1 / 16) == 0) for each in inputs)
        return on_grid and _magnitudes(operator, inputs).max(initial=0) < 2**15
    return _kind(operator) in _VIEWS | _CORRECTLY_ROUNDED | _STEPS


def _magnitudes(operator, inputs):
    arrays = (_finite(each.array) if each.dtype.is_float else each.array for each in inputs)
    return _finite(operator.reference(*arrays))


def _error(operator, inputs, array, dtype):
    """The size of the error that the operator itself may add."""
    size, rounding = _finite(array), _ROUNDING[dtype.computed]
    if _kind(operator) in _VIEWS | _CORRECTLY_ROUNDED | _SELECTIONS:
        return rounding * size + _SMALLEST * (size > 0)
    if _kind(operator) in _SUMS | {"mean", "avg_pool2d"}:
        return (_NARROW_SUMS if _has_narrow_sums(operator, inputs) else rounding) * _magnitudes(
            operator, inputs
        )
    scale = max(_typical(each) for each in (array, *(each.array for each in inputs if each.dtype.is_float)))
    return _ROUNDING[dtype if _kind(operator) in _COARSE else dtype.computed] * (size + scale) + _SMALLEST


def _uncertain(array, dtype, shadows, error, random):
    # The shadow with real roundings keeps its ties, which can fall the same way in every step of a loop.
    errors = [0 if dtype.is_half else error, *[error] * (_SHADOWS - 1)]
    shadows = tuple(_shaken(shadow, size, random) for shadow, size in zip(shadows, errors, strict=True))
    special = np.where(np.isfinite(array), 0, array)
    for shadow in shadows:
        if not _same(np.where(np.isfinite(shadow), 0, shadow), special):
            raise UnpredictableError
        # Near a pole, small errors no longer have small effects.
        if np.any(_finite(shadow - array) > 0.03 * (_finite(array) + _typical(array)) + 1e-5):
            raise UnpredictableError
    return Value(array, dtype, shadows)


def _with_zeros_negated(value):
    return np.where(value.array == 0, -value.array, value.array) if value.dtype.is_float else value.array


def _shaken(array, size, random):
    return np.asarray(array + size * random.standard_normal(array.shape, np.float32))


def _finite(array):
    """Magnitudes, with 0 for NaN and infinities."""
    return np.where(np.isfinite(array), abs(array), 0)


def _typical(array):
    return _finite(array).mean() if array.size else 0


def _same(first, second):
    return np.array_equal(first, second, equal_nan=True)
