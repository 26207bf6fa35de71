"""Moves that give a random loop its states, and the sequence of varying length that one may begin with."""

import math

import numpy as np

from dynfuse.ir.dtypes import DType
from tests.support import random_decoders as decoders
from tests.support.random_moves import any_axis, integers, move, need, with_size
from tests.support.random_weights import weights

MOVES = {}


def _plain_input(draw, shape, dtype):
    """One that is no state yet, and that earlier operators may have read."""
    known = [name for name in draw.plain_inputs() if (draw.shape(name), draw.dtype(name)) == (shape, dtype)]
    return draw.pick(known) if known and draw.chance(0.8) else draw.fresh(shape, dtype, False)


def _fitted(draw, x, shape, dtype):
    """The elements of `x`, repeated or cut."""
    have, want = math.prod(draw.shape(x)), math.prod(shape)
    need(have)
    if draw.shape(x) != shape:
        x = draw.op("reshape", x, shape=[have])
        x = draw.op("tile", x, repeats=[-(-want // have)]) if have < want else x
        x = draw.op("reshape", draw.op("slice", x, starts=[0], ends=[want], axes=[0]), shape=shape)
    return x if draw.dtype(x) is dtype else draw.op("cast", x, to=dtype.value)


def counter(draw, shape=(), limit=None):
    """A state that goes up by one in each step, and returns to 0 at `limit`."""
    state = draw.fresh(shape, draw.pick([DType.I32, DType.I64]), False, 0, limit or 1)
    following = draw.op("add", state, 1)
    draw.carry(state, draw.op("mod", following, limit) if limit else following)
    return state


@move(25, MOVES)
def feed_back(draw, x):
    """The latest result becomes the next value of an input, often one that it was computed from."""
    need(draw.plain_inputs())
    state = draw.pick(draw.plain_inputs())
    draw.carry(state, _fitted(draw, x, draw.shape(state), draw.dtype(state)))


@move(12, MOVES)
def accumulate(draw, x):
    state = _plain_input(draw, draw.shape(x), draw.dtype(x))
    draw.carry(state, draw.op(draw.pick(["add", "sub", "maximum"]), x, state))


@move(12, MOVES)
def pass_along(draw, x):
    """No operator writes these next values: states stay, swap, rotate, or take what another tensor has."""
    shape, dtype = draw.shape(x), draw.dtype(x)
    states = list(dict.fromkeys(_plain_input(draw, shape, dtype) for _ in range(draw.pick([1, 2, 2, 3]))))
    last = draw.pick([states[0], states[0], x, draw.operand(shape, dtype)])
    for state, following in zip(states, [*states[1:], last], strict=True):
        draw.carry(state, following)
    draw.op("maximum", x, draw.pick(states))


@move(35, MOVES)
def overwrite(draw, x):
    """Updates lead from a state to its next value. Some values come from it, and some readers need it."""
    axis, shape, dtype = any_axis(draw, x), draw.shape(x), draw.dtype(x)
    need(all(shape))
    length = shape[axis]
    extent = length + draw.pick([0, 1, 2, 5, 16, 3 * length])
    versions = [_plain_input(draw, with_size(shape, axis, extent), dtype)]
    for _ in range(draw.pick([1, 1, 1, 2, 3])):
        values = x if len(versions) == 1 else draw.operand(shape, dtype)
        if draw.chance(0.3):
            window = draw.op("slice", draw.pick(versions), starts=[-length], ends=[None], axes=[axis])
            values = draw.op("sub", values, window) if draw.chance(0.7) else window
        write = _scatter if draw.chance(0.4) else _update
        versions.append(write(draw, versions[-1], values, axis))
    draw.carry(versions[0], versions[-1])
    for _ in range(draw.pick([0, 1, 1, 2])):
        first, second = draw.pick(versions), draw.pick(versions)
        if draw.chance(0.7):
            first = draw.op("max", first, axis=axis, keepdims=True)
        if draw.chance(0.6):
            draw.op("sub", first, second)


def _update(draw, x, values, axis):
    shape = draw.shape(values)
    length, entries = shape[axis], shape[0] if axis % len(shape) else 1
    last = draw.shape(x)[axis] - length
    if draw.chance(0.7):
        start = counter(draw, draw.pick([(), (), (entries,)]), last + 1)
    else:
        start = integers(draw, entries, 0, last)
    count = [counter(draw, draw.pick([(), (entries,)]), length + 1)] if draw.chance(0.3) else []
    return draw.op("update", x, values, start, *count, axis=axis)


def _scatter(draw, x, values, axis):
    """To places that often repeat, and that move on in each step."""
    shape, limits = draw.shape(values), draw.shape(x)
    reduce, depth = draw.pick(["none", "none", "none", "add", "max"]), axis % len(shape) + 1
    if draw.chance(0.4):
        return draw.op(
            "scatter_elements", x, counter(draw, shape, limits[axis]), values, axis=axis, reduce=reduce
        )
    indices = counter(draw, (*shape[:depth], depth), min(limits[:depth]))
    return draw.op("scatter_nd", x, indices, values, reduce=reduce)


def until(draw, x):
    """A condition on the number of steps, and perhaps on `x`. One that holds only once must still end."""
    turn, last = counter(draw), draw.pick([0, 1, 1, 2, 2, 3, 4, 6])
    condition = draw.op(draw.pick(["eq", "eq", "ge"]), turn, last)
    if draw.chance(0.4) and not draw.values[x].shadows and all(draw.shape(x)):
        positives = draw.op("sum", draw.op("cast", draw.op("gt", x, 0), to="i32"))
        has_changed = draw.op("ne", positives, int(draw.values[positives].array))
        condition = draw.op(draw.pick(["logical_or", "logical_and"]), condition, has_changed)
    return draw.op("reshape", condition, shape=[1, 1]) if draw.chance(0.3) else condition


def sequence(draw):
    """Layers on rows or tokens along axis 1, to which padding does no harm.

    Gives their input, their result, and the tensors whose shapes don't follow the length.
    """
    batch, length = draw.pick([1, 1, 1, 2, 3]), draw.pick([1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 33])
    width, dtype, words = draw.pick(decoders.WIDTHS), draw.pick(decoders.FLOATS), draw.pick([5, 50, 300])
    table = weights(draw, (words, width), dtype, draw.packing) if draw.chance(0.5) else None
    if table:
        source = draw.fresh((batch, length), draw.pick([DType.I32, DType.I64]), False, 0, words)
    else:
        source = draw.fresh((batch, length, width), dtype, False)
    x, count = draw.op("gather", table, source) if table else source, draw.op("size", source, axis=1)

    past = draw.pick([0, 0, 3, 70])
    position = draw.fresh(draw.pick([(), (), (batch,)]), DType.I64, False, 0, past + 1)
    if draw.chance(0.85):
        draw.carry(position, draw.op("add", position, count))
    cursor = decoders.Cursor(position, count, past + length + draw.pick([2, 5, 40, 200]))
    fixed = [count]
    for _ in range(draw.pick([1, 1, 2, 2, 3])):
        match draw.pick(["attention", "attention", "feed forward", "scan", "map", "log", "total"]):
            case "attention":
                x = decoders.attention_layer(draw, x, cursor)
            case "feed forward":
                x = decoders.feed_forward_layer(draw, x)
            case "scan":
                x = draw.op("cumsum", x, axis=1)
            case "map":
                x = draw.op(draw.pick(["add", "mul"]), x, draw.fresh((width,), dtype))
            case "log" if draw.chance(0.5):
                fixed.append(_log_of_slots(draw, x, cursor))
            case "log":
                log = draw.given(np.zeros((batch, cursor.capacity, width)), dtype, False)
                fixed.append(draw.op("update", log, x, position, count, axis=1))
                draw.carry(log, fixed[-1])
            case "total":
                is_real = draw.op("lt", draw.op("arange", stop=decoders.Extent(draw, x)), count)
                real = draw.op("where", draw.op("reshape", is_real, shape=[-1, 1]), x, 0)
                fixed.append(draw.op("sum", real, axis=1))

    last = draw.op("gather", x, draw.op("sub", count, 1), axis=1)
    if draw.chance(0.7):
        shape = with_size(draw.shape(source), 1, draw.pick([1, 1, 1, 2]))
        draw.carry(source, _fitted(draw, _following(draw, last, table), shape, draw.dtype(source)))
    return source, x, [*fixed, last]


def _log_of_slots(draw, x, cursor):
    """A state that takes the rows of `x` as a paged cache does. Several may have one slot."""
    (batch, _, width), slots = draw.shape(x), draw.pick([2, cursor.capacity])
    log = draw.given(np.zeros((slots, batch, width)), draw.dtype(x), False)
    offsets = draw.op("reshape", draw.op("arange", stop=decoders.Extent(draw, x)), shape=[-1, 1])
    places = draw.op("mod", draw.op("add", offsets, draw.op("max", cursor.position)), slots)
    draw.carry(log, written := draw.op("scatter_nd", log, places, draw.op("transpose", x, perm=[1, 0, 2])))
    return written


def _following(draw, last, table):
    if not table:
        return draw.op("tanh", last) if draw.chance(0.5) else last
    if draw.chance(0.3):
        return counter(draw, limit=draw.shape(table)[0])
    return draw.op("argmax", draw.op("linear", decoders.normalized(draw, last), table), axis=-1)
