"""The ways that a random graph grows. Each move adds operators that read the tensor `x`."""

import math

import numpy as np

from dynfuse.ir.bounded import at_most, highest, is_multiple, known_divisor
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic, maximum, minimum
from dynfuse.ops import OPERATORS
from dynfuse.ops.elementwise import Elementwise
from tests.support.uncertainty import UnpredictableError

#: Each move, and how often it is tried.
MOVES = {}


def move(weight, moves=MOVES):
    def register(function):
        moves[function] = weight
        return function

    return register


def need(condition):
    if not condition:
        raise UnpredictableError


def any_axis(draw, x):
    rank = len(draw.shape(x))
    need(rank)
    return draw.random.randrange(-rank, rank)


def with_size(shape, axis, size):
    return tuple(size if position == axis % len(shape) else own for position, own in enumerate(shape))


def is_finite(draw, *tensors):
    draw.finite.update(found := [name for name in tensors if np.isfinite(draw.values[name].array).all()])
    return len(found) == len(tensors)


def between(draw, low, high):
    """Both are included."""
    if is_symbolic([low, high]):
        return low + (high - low) * draw.pick([0, 1, 2, 4]) // 4
    return draw.random.randint(low, high)


def integers(draw, entries, low, high):
    """From `low` to `high`, both included: a number, a scalar, or one for each of so many entries."""
    if draw.chance(0.2):
        return between(draw, low, high)
    dtypes = [each for each in (DType.U8, DType.I16, DType.I32, DType.I64) if at_most(each.lowest, low)]
    dtype = draw.pick(each for each in dtypes if at_most(high, each.highest))
    return draw.fresh(draw.pick([(), (), (1,), (entries,), (entries,)]), dtype, low=low, high=high + 1)


def partner(draw, x, dtype):
    """A number, or a tensor that broadcasts against `x`, left or right."""
    shape = draw.shape(x)
    if draw.chance(0.15):
        if dtype.is_float:
            return draw.or_sized(draw.pick([0.5, 2, -1, 3, 0.1]), lambda n: 1 / n, lambda n: n**-0.5)
        return draw.pick([True]) if dtype is DType.BOOL else draw.or_sized(draw.pick([0, 2, 3]))
    known = [
        name
        for name in draw.values
        if draw.dtype(name) is dtype
        and all(
            1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], draw.shape(name)[::-1], strict=False)
        )
    ]
    if known and draw.chance(0.55):
        return draw.pick(known)
    if draw.chance(0.5):
        shape = [draw.any_size() if size == 1 else draw.pick([1, size]) for size in shape]
        shape = shape[draw.random.randrange(len(shape) + 1) // 2 :]
    return draw.operand(shape, dtype)


@move(14)
def arithmetic(draw, x):
    operands = [x, partner(draw, x, draw.dtype(x))]
    return draw.op(draw.pick(["add", "add", "sub", "mul", "maximum"]), *draw.random.sample(operands, 2))


@move(20)
def elementwise(draw, x):
    dtype = draw.dtype(x)
    fitting = [
        each for each in OPERATORS.values() if issubclass(each, Elementwise) and dtype in each.accepts.members
    ]
    operator = draw.pick(fitting)
    own = [
        sorted(operator.independent[role].members)[0] if role in operator.independent else dtype
        for role in operator.operands
    ]
    operands = [partner(draw, x, each) for each in own]
    operands[draw.pick(position for position, each in enumerate(own) if each is dtype)] = x
    variants = {"clamp": [{"min": 0, "max": 2}, {"max": 1}]}
    variants |= dict.fromkeys(["gelu", "gelu_backward"], ({}, {"approximate": "tanh"}))
    draw.op(operator.name, *operands, **draw.pick(variants.get(operator.name, [{}])))


@move(4)
def cast(draw, x):
    to = draw.any_dtype()
    wraps = to.is_integer and draw.dtype(x).is_integer and draw.chance(0.5)
    draw.op("cast", x, to=to.value, **({"overflow": "wrap"} if wraps else {}))


@move(3)
def choose(draw, x):
    condition = draw.op(draw.pick(["lt", "ge", "eq"]), x, partner(draw, x, draw.dtype(x)))
    if draw.chance(0.5):
        name = draw.pick(["logical_and", "logical_or", "logical_xor", "logical_not"])
        condition = draw.op(name, condition, *[partner(draw, x, DType.BOOL)][: name != "logical_not"])
    draw.op("where", condition, x, partner(draw, x, draw.dtype(x)))


@move(1)
def count(draw, x):
    need(draw.shape(x))
    start, step = draw.or_sized(0), draw.or_sized(1, lambda _: 2, lambda _: -1)
    bounds = {"start": start, "stop": start + draw.shape(x)[-1] * step, "step": step}
    given = {key: value for key, value in bounds.items() if (key, value) not in (("start", 0), ("step", 1))}
    draw.op("add", x, draw.op("arange", **given, dtype=draw.dtype(x).value))


@move(7)
def reshape(draw, x):
    factors = []
    for size in draw.shape(x):
        units = [*range(1, min(known_divisor(size), 64) + 1), draw.or_sized(0)]
        divisor = draw.pick([each for each in units if each and is_multiple(size, each)] or [1])
        factors += [divisor, size // divisor]
    if draw.chance(0.3):
        draw.random.shuffle(factors)
    cuts = sorted(draw.random.randrange(len(factors) + 1) for _ in range(draw.pick([0, 1, 1, 2, 2, 3, 3])))
    bounds = zip([0, *cuts], [*cuts, None], strict=True)
    draw.op("reshape", x, shape=[math.prod(factors[start:end]) for start, end in bounds])


@move(7)
def transpose(draw, x):
    rank = len(draw.shape(x))
    draw.op("transpose", x, perm=draw.random.sample(range(rank), rank))


@move(2)
def broadcast(draw, x):
    shape = [draw.any_size() if size == 1 else size for size in draw.shape(x)]
    draw.op("broadcast", x, shape=[*[draw.or_sized(draw.pick([1, 2, 3, 8]))] * draw.pick([0, 1]), *shape])


@move(5)
def cut(draw, x):
    axis = any_axis(draw, x)
    size, step = draw.shape(x)[axis], draw.pick([1, 1, 1, 2, 3, -1, -1, -2])
    bounds = [draw.pick([None, None, 1, size // 3]), draw.pick([None, None, -1, size // 2 + 1])]
    bounds[0] = draw.or_sized(bounds[0], lambda _: -1, lambda _: -3, lambda n: -n)
    bounds[1] = draw.or_sized(bounds[1], lambda _: 8)
    start, end = bounds if step > 0 else bounds[::-1]
    draw.op("slice", x, starts=[start], ends=[end], axes=[axis], steps=[step])


@move(2)
def split(draw, x):
    axis = any_axis(draw, x)
    size = draw.shape(x)[axis]
    first = draw.pick([size // 2, size // 2, between(draw, 0, size)])
    halves = draw.op("split", x, sizes=[first, size - first], axis=axis, results=2)
    if draw.chance(0.5):
        draw.op("mul", *halves)


@move(4)
def pad(draw, x):
    pads = [draw.pick([[0, 0], [0, 0], [1, 1], [0, 3], [2, 0], [8, 8]]) for _ in draw.shape(x)]
    pads[-1:] = [[draw.or_sized(side) for side in pair] for pair in pads[-1:]]
    mode = draw.pick(["constant", "constant", "edge", "reflect", "wrap"])
    draw.op("pad", x, pads=pads, mode=mode, value=draw.pick([0, 0, 1]))


@move(4)
def concat(draw, x):
    axis, shape = any_axis(draw, x), draw.shape(x)
    sizes = [draw.pick([shape[axis], draw.any_size()]) for _ in range(draw.pick([1, 1, 2, 3]))]
    parts = [x, *(draw.operand(with_size(shape, axis, size), draw.dtype(x)) for size in sizes)]
    draw.op("concat", *draw.random.sample(parts, len(parts)), axis=axis)


@move(1)
def stack(draw, x):
    shape, dtype = draw.shape(x), draw.dtype(x)
    parts = [x, *(draw.operand(shape, dtype) for _ in range(draw.pick([0, 1, 2])))]
    parts += [draw.op("full", 1, shape=shape, dtype=dtype.value)] if draw.chance(0.3) else []
    draw.op("stack", *draw.random.sample(parts, len(parts)), axis=draw.random.randint(-1, len(shape)))


@move(2)
def classify(draw, x):
    need(draw.shape(x) and draw.shape(x)[-1])
    *rows, classes = draw.shape(x)
    labels = draw.fresh(rows, draw.pick([DType.I32, DType.I64]), low=0, high=classes)
    if draw.chance(0.4):
        draw.op("mul", x, draw.op("one_hot", labels, num_classes=classes, dtype=draw.dtype(x).value))
    else:
        draw.op("cross_entropy", x, labels, **draw.pick([{}, {"ignore": 0}]))


@move(2)
def drop_out(draw, x):
    draw.op("dropout", x, draw.operand((), DType.I32), rate=draw.pick([0.5, 0.5, 0.1, 0]))


@move(3)
def branches(draw, x):
    """Products of one input are joined, and a later one may read the earlier ones, as in a DenseNet."""
    need(draw.shape(x))
    dtype, parts, axis = draw.dtype(x), [], draw.pick([-1, -1, 0])
    columns = draw.any_size()
    for _ in range(draw.pick([2, 2, 3])):
        source = draw.op("concat", *parts, axis=-1) if axis and parts and draw.chance(0.5) else x
        weights = draw.fresh((draw.shape(source)[-1], draw.any_size() if axis else columns), dtype)
        product = draw.op("matmul", source, weights)
        parts.append(draw.op("neg", product) if draw.chance(0.5) else product)
    draw.op("concat", *parts, axis=axis)


@move(3)
def gather(draw, x):
    if draw.dtype(x).is_integer and draw.chance(0.5):
        draw.op("gather", draw.fresh((7, draw.any_size()), draw.any_dtype()), draw.op("mod", x, 7))
        return
    axis = any_axis(draw, x)
    limit = minimum(draw.shape(x)[axis], 127)
    need(limit)
    shape = [draw.any_size() for _ in range(draw.pick([0, 1, 1, 2]))]
    indices = draw.fresh(shape, draw.pick([DType.I8, DType.I32, DType.I64]), low=-limit, high=limit)
    draw.op("gather", x, indices, axis=axis)


@move(14)
def meet_itself(draw, x):
    """A computed tensor is read in place and elsewhere, which is what a wrong fusion would mix up."""
    axis, shape = any_axis(draw, x), draw.shape(x)
    x = draw.op("add", x, 1) if draw.chance(0.5) else x
    order = draw.random.sample(range(len(shape)), len(shape))
    match draw.pick(["flipped", "shuffled", "shifted", "reduced"]):
        case "flipped":
            other = draw.op("slice", x, starts=[None], ends=[None], axes=[axis], steps=[-1])
        case "shuffled":
            other = draw.op("reshape", draw.op("transpose", x, perm=order), shape=shape)
        case "shifted":
            padded = draw.op("pad", x, pads=[[size, 0] for size in with_size([0] * len(shape), axis, 1)])
            other = draw.op("slice", padded, starts=[0], ends=[-1], axes=[axis])
        case "reduced":
            shuffled = draw.op("reshape", draw.op("transpose", x, perm=order), shape=shape)
            other = draw.op("max", shuffled, axis=axis, keepdims=True)
    draw.op("sub", *draw.random.sample([x, other], 2))


@move(2)
def stencil(draw, x):
    axis = any_axis(draw, x)
    ends = [(1, None), (None, -1)]
    draw.op("sub", *(draw.op("slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in ends))


@move(13)
def reduce(draw, x):
    shape, name = draw.shape(x), draw.pick(["sum", "sum", "mean", "prod", "max", "min", "argmax", "argmin"])
    axis = any_axis(draw, x) if draw.chance(0.9) else None
    if not name.startswith("arg") and draw.chance(0.3):
        axis = draw.random.sample(range(len(shape)), draw.random.randint(0, len(shape)))
    if name == "prod" and draw.dtype(x).is_float:
        # A long product overflows or not, depending on its order.
        need(isinstance(axis, int) and at_most(shape[axis], 8))
    reduced = draw.op(name, x, axis=axis, keepdims=draw.chance(0.6))
    if draw.chance(0.4):
        draw.op(draw.pick(["sub", "mul"]), x, reduced)


@move(6)
def normalize(draw, x):
    axis, dtype = any_axis(draw, x), draw.dtype(x)
    name = draw.pick(["softmax", "softmax", "layer_norm", "rms_norm"])
    if name == "softmax":
        log, beta = draw.chance(0.3), draw.or_sized(draw.pick([1, 1, 0.5, -2]), lambda n: n**-0.5)
        draw.op(name, x, axis=axis, log=log, beta=beta)
    else:
        count = draw.random.randrange(len(OPERATORS[name].operands))
        draw.op(name, x, *(draw.operand(draw.shape(x)[axis:], dtype) for _ in range(count)), axis=axis)


def long_rows(draw, x):
    """`x` if it has a long axis, or else a new tensor that has; and that axis."""
    shape = draw.shape(x)
    if max(map(highest, shape), default=0) < 500:
        rows, length = draw.or_sized(draw.pick([1, 3, 8])), draw.pick([1031, 9001, 12000])
        shape = (rows, draw.or_sized(length, lambda n: n * (length // highest(n) + 1)))[
            :: draw.pick([1, 1, -1])
        ]
        x = draw.fresh(shape, draw.dtype(x), constant=False)
    return x, shape.index(max(shape, key=highest))


@move(1)
def spread(draw, x):
    """A variance or a softmax from its parts, which a long row gives in one pass."""
    x, axis = long_rows(draw, x)
    centre = draw.pick(["mean", "max"])
    d = draw.op("sub", x, draw.op(centre, x, axis=axis, keepdims=True))
    terms = draw.op("mul", d, d) if centre == "mean" else draw.op("exp", d)
    total = draw.op("mean", terms, axis=axis, keepdims=True)
    if draw.chance(0.5):
        draw.op("mul", d, total)


@move(1)
def pass_on(draw, x):
    """A large result of a reduction's group, which another group reads."""
    x, axis = long_rows(draw, x)
    shape = draw.shape(x)
    if draw.chance(0.5):
        large = draw.op("softmax", x, axis=axis, log=draw.chance(0.7))
    else:
        large = draw.op(
            "mul", draw.operand(shape, draw.dtype(x)), draw.op("max", x, axis=axis, keepdims=True)
        )
    if draw.chance(0.5):
        indices = draw.fresh(with_size(shape, axis, draw.pick([1, 1, 3])), DType.I32, low=0, high=shape[axis])
        draw.op("gather_elements", large, indices, axis=axis)
    else:
        draw.op(draw.pick(["sum", "max"]), large, axis=any_axis(draw, x))


@move(1)
def all_pairs(draw, x):
    dtype, coordinates = draw.dtype(x), draw.pick([2, 3, 5])
    points, centres = map(draw.or_sized, draw.pick([(160, 124), (75, 257), (520, 36)]))
    d = draw.op("sub", draw.fresh((points, 1, coordinates), dtype), draw.fresh((centres, coordinates), dtype))
    distances = draw.op(draw.pick(["sum", "sum", "max"]), draw.op("mul", d, d), axis=2, keepdims=True)
    for _ in range(draw.pick([1, 1, 2])):
        if draw.chance(0.5):
            draw.op(draw.pick(["argmin", "min"]), distances, axis=draw.pick([0, 1, 1]))
        else:
            draw.op(draw.pick(["sum", "max"]), draw.op("mul", d, distances), axis=draw.pick([0, 1, 1]))


@move(1)
def batch_norm(draw, x, axis=None):
    axis = any_axis(draw, x) if axis is None else axis
    shape, dtype = (draw.shape(x)[axis],), draw.dtype(x)
    statistics = [draw.fresh(shape, dtype, True, low, 4) for low in (1, -3, -3, 1)]
    return draw.op("batch_norm", x, *statistics, axis=axis)


@move(2)
def normalize_by_the_batch(draw, x):
    axis = any_axis(draw, x)
    affine = [draw.operand((draw.shape(x)[axis],), draw.dtype(x)) for _ in range(draw.pick([0, 1, 2, 2]))]
    draw.op("batch_norm_training", x, *affine, axis=axis, results=3)


@move(7)
def matmul(draw, x):
    shape, flips = draw.shape(x), [draw.chance(0.3), draw.chance(0.3)]
    need(shape)
    place = draw.pick([0, 1])
    inner = shape[-1 if len(shape) == 1 or flips[place] == place else -2]
    free = draw.pick([draw.any_size(), draw.any_size(), shape[-1], 72, 136])
    batch = [draw.pick([size, size, 1]) for size in shape[:-2]] if draw.chance(0.5) else []
    other = [*batch, *((free, inner) if flips[1 - place] != place else (inner, free))]
    operands = [x, draw.operand([inner] if draw.chance(0.08) else other, draw.dtype(x))]
    draw.op("matmul", *operands[:: 1 - 2 * place], transpose_a=flips[0], transpose_b=flips[1])


@move(3)
def small_product(draw, x):
    """Few columns and a short sum, with a second input in the epilogue."""
    need(draw.shape(x))
    dtype, columns = draw.dtype(x), draw.pick([1, 1, 2, 3])
    rows = draw.op("reshape", x, shape=[-1, 1]) if draw.chance(0.5) else x
    product = draw.op("matmul", rows, draw.fresh((draw.shape(rows)[-1], columns), dtype))
    draw.op("add", product, draw.fresh(draw.shape(product), dtype))


@move(4)
def gemm(draw, x):
    need(len(draw.shape(x)) == 2)
    dtype, flips = draw.dtype(x), {"transpose_a": draw.chance(0.3), "transpose_b": draw.chance(0.5)}
    (m, k), n = draw.shape(x)[:: -1 if flips["transpose_a"] else 1], draw.any_size()
    b = draw.operand((n, k) if flips["transpose_b"] else (k, n), dtype)
    c = [draw.operand(draw.pick([(m, n), (n,), (m, 1)]), dtype)] if draw.chance(0.7) else []
    draw.op("gemm", x, b, *c, alpha=draw.pick([1, 0.5, 2]), beta=draw.pick([1, 0.5]), **flips)


@move(2)
def rotate(draw, x):
    need(draw.shape(x) and at_most(2, draw.shape(x)[-1]))
    *outer, length = draw.shape(x)
    shape = [*(draw.pick([1, size]) for size in outer), draw.pick([length // 2, length // 2, 1])]
    cos, sin = (draw.fresh(shape, draw.dtype(x)) for _ in range(2))
    draw.op("rotary_embedding", x, cos, sin, interleaved=draw.chance(0.5))


@move(3)
def select_among_inexact(draw, x):
    """The values lie far apart, so only two evaluations that disagree could change the choice."""
    axis, shape, dtype = any_axis(draw, x), draw.shape(x), draw.dtype(x)
    need(dtype.is_float)

    def steps(shape, _):
        return 0.25 + 2 * (draw.noise.random(shape).argsort(axis) / max(shape[axis], 1))

    spread = draw.made(steps, shape, dtype)
    producer = draw.pick(["exp", "rsqrt", "log", "tanh", "sigmoid", "batch_norm"])
    if producer == "batch_norm":
        inexact = batch_norm(draw, spread, (axis + 1) % len(shape))
    else:
        inexact = draw.op(producer, spread)
    if draw.chance(0.2):
        draw.op("sort", inexact, axis=axis, descending=draw.chance(0.5), results=2)
    elif draw.chance(0.6):
        draw.op("top_k", inexact, k=draw.pick([1, 2, 5]), axis=axis, largest=draw.chance(0.5), results=2)
    else:
        draw.op(draw.pick(["argmax", "argmin"]), inexact, axis=axis)


@move(4)
def linear(draw, x):
    need(draw.shape(x))
    dtype, width = draw.dtype(x), draw.pick([draw.any_size(), draw.shape(x)[-1]])
    for _ in range(draw.pick([1, 1, 2, 3])):
        bias = [draw.fresh((width,), dtype, True)] if draw.chance(0.5) else []
        y = draw.op("linear", x, draw.fresh((width, draw.shape(x)[-1]), dtype, draw.chance(0.8)), *bias)
    if draw.chance(0.2):
        batch_norm(draw, y, -1)


@move(2)
def gather_linear(draw, x):
    """Each row of `x` goes through one matrix or several. Two products may share their indices."""
    shape, dtype = draw.shape(x), draw.dtype(x)
    need(shape and dtype.is_float)
    matrices, width = draw.pick([1, 2, 5, 40]), draw.any_size()
    rows = [draw.pick([1, 3]) if size == 1 else size for size in shape[:-1]]
    indices = draw.fresh(rows, draw.pick([DType.I32, DType.I64]), low=-matrices, high=matrices)
    results = [
        draw.op(
            "gather_linear", x, draw.fresh((matrices, width, shape[-1]), dtype, draw.chance(0.8)), indices
        )
        for _ in range(draw.pick([1, 2]))
    ]
    if len(results) > 1:
        draw.op("mul", *results)


def any_layout(draw, x):
    """Channels are seldom a run-time size."""
    layouts = ["nhwc", "nchw"]
    return draw.pick([each for each in layouts if not is_symbolic(draw.shape(x)[each.index("c")])] or layouts)


def sliding(draw, x):
    return {
        "stride": draw.pick([1, 1, 2, [2, 1]]),
        "padding": draw.pick([0, 1, "same", "same", [0, 1, 1, 0]]),
        "layout": any_layout(draw, x),
    }


@move(20)
def convolve(draw, x):
    need(len(draw.shape(x)) == 4)
    attributes, dtype = sliding(draw, x), draw.dtype(x)
    axis = attributes["layout"].index("c")
    channels = draw.shape(x)[axis]
    groups = max(1, draw.pick([1, 1, 1, known_divisor(channels), known_divisor(channels, 2)]))
    outputs = draw.pick([channels, groups * draw.pick([1, 2, 5, 8, 24])])
    sizes = {"o": outputs, "i": channels // groups, "h": draw.pick([1, 2, 3, 3]), "w": draw.pick([1, 3, 3])}
    order = draw.pick(["ohwi", "oihw", "hwio"])
    weights = draw.fresh([sizes[letter] for letter in order], dtype, draw.chance(0.7))
    bias = [draw.operand((outputs,), dtype, True)] if draw.chance(0.5) else []
    attributes |= {"groups": groups, "weight_layout": order, "dilation": draw.pick([1, 1, 1, 2])}
    y = draw.op(
        "conv2d", x, weights, *bias, method=draw.pick(["auto", "auto", "direct", "gemm"]), **attributes
    )
    if draw.chance(0.2):
        batch_norm(draw, y, axis)
    elif draw.chance(0.4):
        draw.op("add", x, y)


@move(7)
def pool(draw, x):
    need(len(draw.shape(x)) == 4)
    name, kernel = draw.pick(["max_pool2d", "avg_pool2d"]), draw.pick([2, 3, [1, 3]])
    draw.op(name, x, kernel=kernel, ceil_mode=draw.chance(0.3), **sliding(draw, x))


@move(4)
def resize(draw, x):
    need(len(draw.shape(x)) == 4)
    mode = draw.pick(["nearest", "bilinear"])
    need(mode == "nearest" or is_finite(draw, x))
    coordinates = draw.pick(["half_pixel", "asymmetric", "align_corners"])
    size, layout = [draw.any_size(), draw.any_size()], any_layout(draw, x)
    extents, more = [draw.shape(x)[layout.index(axis)] for axis in "hw"], {}
    if is_symbolic(extents) and draw.chance(0.4):
        up, down = draw.pick([(2, 1), (3, 1), (3, 2), (1, 2), (3, 4)])
        size, more = [each * up // down for each in extents], draw.pick([{}, {"scale": up / down}])
    draw.op("resize", x, size=size, mode=mode, coordinates=coordinates, layout=layout, **more)


@move(10)
def attend(draw, x):
    need(len(draw.shape(x)) == 4)
    (batch, heads, queries, inner), dtype = draw.shape(x), draw.dtype(x)
    keys, is_whole = draw.pick([queries, draw.any_size(), 70, 800]), draw.chance(0.6)
    need(at_most(batch * heads * queries * keys, 200_000))
    shared = (batch, draw.pick([heads, 1]) if is_whole else heads, keys)
    k, v = (draw.operand((*shared, size), dtype) for size in (inner, draw.pick([inner, draw.any_size()])))
    # Whether a hidden infinity counts as 0 times infinity is left open.
    need(dtype.is_float and is_finite(draw, x, k, v))
    if is_whole:
        shape = [draw.pick([1, size]) for size in (batch, heads, queries)]
        mask = [draw.operand((*shape, keys), draw.pick([DType.BOOL, dtype]))] if draw.chance(0.4) else []
        causal = draw.pick([False, False, "start", "end"])
        scale = {"scale": 1 / keys} if is_symbolic(keys) and draw.chance(0.15) else {}
        window = {"window": draw.pick([1, 5, 64, 100])} if causal and draw.chance(0.3) else {}
        draw.op("attention", x, k, v, *mask, causal=causal, **scale, **window)
    else:
        scores = draw.op(
            "mul", draw.op("matmul", x, k, transpose_b=True), inner**-0.5 if is_symbolic(inner) else 0.25
        )
        draw.op("matmul", draw.op("softmax", scores), v)


@move(6)
def attend_with_offset(draw, x):
    need(draw.dtype(x).is_float)
    if len(draw.shape(x)) != 4:
        sizes = [1, 1, 2, 3], [1, 2, 4], [1, 1, 1, 2, 5, 16, 70], [8, 16, 24, 32, 64, 128, 264]
        batch, heads, queries, inner = map(draw.pick, sizes)
        x = draw.fresh([draw.or_sized(batch), heads, draw.or_sized(queries), inner], draw.dtype(x))
    need(is_finite(draw, x))
    (batch, heads, queries, inner), dtype = draw.shape(x), draw.dtype(x)
    keys = draw.or_sized(draw.pick([queries, draw.any_size(), 70, 200, 800]), lambda n: n + queries)
    need(at_most(batch * heads * queries * keys, 200_000))
    offset = integers(
        draw, batch, *draw.pick([(0, maximum(keys - queries, 0))] * 3 + [(-queries - 1, keys + 1)])
    )
    shared = (batch, draw.pick([heads, 1]), keys)

    def pages(size):
        """Rows may share pages, and the last page is cropped."""
        page, count = draw.pick([1, 7, 16, 32, 48]), draw.pick([1, 3, 20])
        pool = draw.operand((count, page, shared[1], size), dtype)
        need(is_finite(draw, pool))
        table = draw.fresh(
            (batch, -(-keys // page)), draw.pick([DType.I32, DType.I64]), low=-count, high=count
        )
        own = draw.op("reshape", draw.op("gather", pool, table), shape=[batch, -1, shared[1], size])
        return draw.op(
            "slice", draw.op("transpose", own, perm=[0, 2, 1, 3]), axes=[2], starts=[0], ends=[keys]
        )

    def cache(size):
        """What no query sees may hold anything."""
        if not is_symbolic((batch, keys)) and batch and keys and size and draw.chance(0.3):
            return pages(size)
        clean = draw.operand((*shared, size), dtype)
        need(is_finite(draw, clean))
        if draw.chance(0.5):
            return clean
        filler = draw.pick([np.nan, np.inf])

        def spoilt(shape, real):
            ends = np.ravel(real(offset)).astype(np.int64)[:, None] + real(queries)
            is_unseen = (np.arange(shape[2]) >= ends)[:, None, :, None]
            return np.where(is_unseen, filler, np.resize(draw.values[clean].array, shape))

        return draw.made(spoilt, draw.shape(clean), dtype, depends_on=[offset, queries])

    k, v = cache(inner), cache(draw.pick([inner, inner, draw.any_size()]))
    shape = [*(draw.pick([1, size]) for size in (batch, heads, queries)), keys]
    mask = draw.operand(shape, draw.pick([DType.BOOL, dtype])) if draw.chance(0.3) else None
    window = {"window": draw.pick([1, 5, 64, 100])} if draw.chance(0.3) else {}
    draw.op("attention", x, k, v, mask, offset, **window)


@move(4)
def update(draw, x):
    """`x` is what is written to, or the values."""
    axis, shape, dtype = any_axis(draw, x), draw.shape(x), draw.dtype(x)
    size = draw.pick([1, draw.any_size()])
    if draw.chance(0.5):
        x, values = draw.operand(with_size(shape, axis, shape[axis] + size), dtype), x
    else:
        values = draw.operand(with_size(shape, axis, size), dtype)
    extent, length = draw.shape(x)[axis], draw.shape(values)[axis]
    entries, most = shape[0] if axis % len(shape) else 1, minimum(extent, length)
    count = [integers(draw, entries, 0, most)] if not at_most(length, extent) or draw.chance(0.4) else []
    draw.op("update", x, values, integers(draw, entries, 0, extent - most), *count, axis=axis)


@move(7)
def slide_in_other_ranks(draw, x):
    rank, dtype = len(draw.shape(x)) - 2, draw.dtype(x)
    need(1 <= rank <= 3)
    kind, kernel = draw.pick(["conv", "conv_transpose", "max_pool", "avg_pool"]), draw.pick([1, 2, 3])
    attributes = {"stride": draw.pick([1, 2]), "padding": draw.pick([0, kernel // 2])}
    if kind.endswith("pool"):
        draw.op(f"{kind}{rank}d", x, kernel=kernel, **attributes)
        return
    ends = (draw.any_size(), draw.shape(x)[-1])[:: 1 if kind == "conv" else -1]
    weights = draw.fresh((ends[0], *[kernel] * rank, ends[1]), dtype)
    # Whether an infinity meets the zeros between a transposed convolution's inputs is left open.
    need(kind == "conv" or is_finite(draw, x, weights))
    draw.op(f"{kind}{rank}d", x, weights, **attributes)


def any_k(draw, x, axis):
    length, k = draw.shape(x)[axis], draw.pick([1, 2, 5])
    return draw.pick([k, k, minimum(k, length), length // 2]) if is_symbolic(length) else k


@move(4)
def rearrange(draw, x):
    axis = any_axis(draw, x)
    variants = {
        "tile": {"repeats": [draw.or_sized(draw.pick([1, 1, 2, 3])) for _ in draw.shape(x)]},
        "roll": {"shift": draw.or_sized(draw.pick([1, -3, 8])), "axis": draw.pick([axis, axis, None])},
        "trilu": {"k": draw.or_sized(draw.pick([0, 1, -2]), lambda n: 3 - n), "upper": draw.chance(0.5)},
        "depth_to_space": {"block": 2, "layout": draw.pick(["nhwc", "nchw"])},
        "space_to_depth": {"block": 2, "layout": draw.pick(["nhwc", "nchw"])},
        "cumsum": {"axis": axis, "reverse": draw.chance(0.3), "exclusive": draw.chance(0.3)},
        "sort": {"axis": axis, "descending": draw.chance(0.5), "results": 2},
        "top_k": {"k": any_k(draw, x, axis), "axis": axis, "largest": draw.chance(0.5), "results": 2},
    }
    if draw.dtype(x).is_integer:
        variants["cumprod"] = variants["cumsum"]
    name = draw.pick(variants)
    draw.op(name, x, **variants[name])


@move(1)
def pick_elements(draw, x):
    axis, shape = any_axis(draw, x), draw.shape(x)
    need(all(shape))
    if draw.chance(0.5):
        indices = draw.fresh((draw.any_size(), 1), DType.I64, low=0, high=shape[0])
        draw.op("gather_nd", x, indices)
    else:
        indices = draw.fresh(with_size(shape, axis, draw.any_size()), DType.I32, low=0, high=shape[axis])
        draw.op("gather_elements", x, indices, axis=axis)


@move(3)
def scatter(draw, x):
    """`x` is what is written to, or the values. The counts reach both forms, and three levels of the scan."""
    shape, dtype = draw.shape(x), draw.dtype(x)
    need(shape and all(shape))
    # A long product overflows or not, depending on its order.
    reduce = draw.pick(["none", "none", "add", "add", "max", "min", *["mul"] * (not dtype.is_float)])
    count, is_values = draw.or_sized(draw.pick([1, 3, 8, 9, 16, 33, 300])), draw.chance(0.4)
    if draw.chance(0.5):
        axis = any_axis(draw, x)
        if is_values:
            x, values = draw.operand(with_size(shape, axis, draw.any_size()), dtype), x
        else:
            shape = with_size([draw.pick([size, size, size, 1]) for size in shape], axis, count)
            values = draw.operand(shape, dtype) if draw.chance(0.8) else 1
        limit = draw.shape(x)[axis]
        need(limit)
        indices = draw.fresh(shape, draw.pick([DType.I32, DType.I64]), low=-limit, high=limit)
        draw.op("scatter_elements", x, indices, values, axis=axis, reduce=reduce)
        return
    if is_values:
        count, depth, values = shape[0], 1, x
        x = draw.operand(with_size(shape, 0, draw.any_size()), dtype)
    else:
        depth = draw.random.randint(1, len(shape))
        values = draw.operand((count, *shape[depth:]), dtype)
    limits = draw.shape(x)[:depth]
    need(all(limits))
    indices = draw.fresh((count, depth), DType.I64, low=[-each for each in limits], high=limits)
    draw.op("scatter_nd", x, indices, values, reduce=reduce)


@move(2)
def add_noise(draw, x):
    counter = draw.operand((), draw.pick([DType.I32, DType.I64, DType.U64]))
    noise = draw.op(draw.pick(["random_uniform", "random_normal"]), counter, shape=draw.shape(x))
    if draw.chance(0.5):
        draw.op("where", draw.op("lt", noise, 0.5), x, 0)
    else:
        draw.op("add", x, draw.op("cast", noise, to=draw.dtype(x).value))


@move(2)
def einsum(draw, x):
    sizes = dict(zip("abcdefgh", draw.shape(x), strict=False))
    own = "".join(sizes)
    sizes["z"] = draw.any_size()
    other, result = (
        "".join(draw.random.sample(list(sizes), draw.random.randint(1, len(sizes)))) for _ in "12"
    )
    # A sum that is taken before the product meets infinities differently.
    operands = [x, draw.operand([sizes[letter] for letter in other], draw.dtype(x))]
    need(is_finite(draw, *operands))
    draw.op("einsum", *operands, equation=f"{own},{other}->{result}")


@move(6)
def any_operator(draw, x):
    """Reaches operators that no other move knows, if they take one tensor and need at most an axis."""
    operator = draw.pick(
        each
        for each in OPERATORS.values()
        if not issubclass(each, Elementwise)
        and each.operand_names(1)
        and {key for key, field in each.model_fields.items() if field.is_required()} <= {"axis", "groups"}
    )
    need(not ("prod" in operator.name and draw.dtype(x).is_float))
    attributes = {"axis": any_axis(draw, x), "groups": draw.pick([1, 2])}
    draw.op(
        operator.name, x, **{key: value for key, value in attributes.items() if key in operator.model_fields}
    )
