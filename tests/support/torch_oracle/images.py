"""Convolution, pooling, resizing and pixel shuffles. PyTorch's take their channels first."""

import math
from fractions import Fraction
from functools import partial

import torch
from torch.nn import functional

from tests.support.torch_oracle.integers import I64

_HALF = Fraction(1, 2)


def padded(x, pads, value=0):
    """`pads` has a pair for each of the last axes. `functional.pad` would round an i64 `value` to f64."""
    amounts = [amount for pair in reversed(pads) for amount in pair]
    is_inside = functional.pad(torch.ones_like(x, dtype=torch.bool), amounts)
    return functional.pad(x, amounts).where(is_inside, x.new_tensor(value))


def _in_any_layout(function):
    def apply(x, *others, layout="nhwc", **attributes):
        if layout.endswith("c"):
            return function(x.movedim(-1, 1), *others, channels_last=True, **attributes).movedim(1, -1)
        return function(x, *others, channels_last=False, **attributes)

    return apply


def _per_axis(x, numbers):
    numbers = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
    return numbers * (x.ndim - 2) if len(numbers) == 1 else numbers


def _spans(kernel, dilation):
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]


def _pads(x, padding, spans=(), stride=()):
    """A pair for each spatial axis."""
    if padding == "same":
        sizes = zip(x.shape[2:], spans, stride, strict=True)
        totals = [max(0, (math.ceil(size / step) - 1) * step + span - size) for size, span, step in sizes]
        return [(total // 2, total - total // 2) for total in totals]
    amounts = _per_axis(x, 0 if padding == "valid" else padding)
    if len(amounts) == x.ndim - 2:
        return [(amount, amount) for amount in amounts]
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _window_counts(x, pads, spans, stride):
    axes = zip(x.shape[2:], pads, spans, stride, strict=True)
    return [(size + sum(pair) - span) // step + 1 for size, pair, span, step in axes]


def _biased(y, bias):
    return y if bias is None else (y.movedim(1, -1) + bias).movedim(-1, 1)


def _conv(
    x,
    w,
    bias=None,
    *,
    channels_last,
    stride=1,
    padding=0,
    dilation=1,
    groups=1,
    weight_layout=None,
    method=None,
):
    if weight_layout:
        w = w.movedim([weight_layout.index("o"), weight_layout.index("i")], [0, 1])
    elif channels_last:
        w = w.movedim(-1, 1)
    w = w.clone(memory_format=torch.contiguous_format)  # PyTorch's gradient refuses some strides.
    stride, dilation = _per_axis(x, stride), _per_axis(x, dilation)
    spans = _spans(w.shape[2:], dilation)
    pads = _pads(x, padding, spans, stride)
    counts = _window_counts(x, pads, spans, stride)
    if not (w.numel() and all(counts)):  # PyTorch refuses these.
        return _biased(x.new_zeros(len(x), len(w), *counts), bias)
    return getattr(functional, f"conv{x.ndim - 2}d")(padded(x, pads), w, bias, stride, 0, dilation, groups)


def _conv_transpose(
    x, w, bias=None, *, channels_last, stride=1, padding=0, output_padding=0, dilation=1, groups=1
):
    w = w.movedim(-1, 1) if channels_last else w
    stride, dilation = _per_axis(x, stride), _per_axis(x, dilation)
    if x.numel() and w.numel():
        whole = getattr(functional, f"conv_transpose{x.ndim - 2}d")(
            x, w, None, stride, 0, 0, groups, dilation
        )
    else:  # PyTorch refuses these.
        axes = zip(x.shape[2:], stride, _spans(w.shape[2:], dilation), strict=True)
        whole = x.new_zeros(
            len(x), w.shape[1] * groups, *((size - 1) * step + span for size, step, span in axes)
        )
    # PyTorch's own `padding` is the same at both ends.
    cuts = zip(_pads(x, padding), _per_axis(x, output_padding), strict=True)
    return _biased(padded(whole, [(-before, extra - after) for (before, after), extra in cuts]), bias)


def _windows(pads, spans, stride, dilation, ceil_mode, x, value, beyond):
    """Each window's elements, along a last axis. `beyond` is for where `ceil_mode` overhangs."""
    image = padded(padded(x, pads, value), [(0, step - 1 if ceil_mode else 0) for step in stride], beyond)
    for axis, (span, step, gap, (before, _)) in enumerate(zip(spans, stride, dilation, pads, strict=True), 2):
        image = image.unfold(axis, span, step)[..., ::gap]
        if ceil_mode and (image.shape[axis] - 1) * step >= before + x.shape[axis]:
            image = image.narrow(axis, 0, image.shape[axis] - 1)
    return image.flatten(x.ndim)


def _pool(
    kind,
    x,
    *,
    channels_last,
    kernel,
    stride=None,
    padding=0,
    dilation=1,
    ceil_mode=False,
    count_padding=False,
):
    kernel, stride, dilation = (_per_axis(x, each) for each in (kernel, stride or kernel, dilation))
    spans = _spans(kernel, dilation)
    pads = _pads(x, padding, spans, stride)
    if padding == "same" and not x.numel():
        return x.new_empty(*x.shape[:2], *_window_counts(x, pads, spans, stride))
    fits_pytorch = all(
        before == after <= taps // 2 and taps == span <= size
        for (before, after), taps, span, size in zip(pads, kernel, spans, x.shape[2:], strict=True)
    )
    if fits_pytorch and x.is_floating_point() and x.numel():
        options = {"ceil_mode": ceil_mode} | ({"count_include_pad": count_padding} if kind == "avg" else {})
        pool = getattr(functional, f"{kind}_pool{x.ndim - 2}d")
        return pool(x, kernel, stride, [before for before, _ in pads], **options)
    windows = partial(_windows, pads, spans, stride, dilation, ceil_mode)
    if kind == "max":
        lowest = -torch.inf if x.is_floating_point() else I64.min
        return windows(x, lowest, lowest).max(-1).values  # Unlike `amax`, this picks one of a tie.
    return windows(x, 0, 0).sum(-1) / windows(torch.ones_like(x), count_padding, 0).sum(-1)


def _source_positions(old, new, scale, coordinates):
    """As fractions, since `nearest` rounds exactly."""
    step = 1 / Fraction(scale) if scale else Fraction(old, new)
    centred = [(i + _HALF) * step - _HALF for i in range(new)]
    return {
        "half_pixel": centred,
        "asymmetric": [i * step for i in range(new)],
        "align_corners": [i * Fraction(old - 1, max(new - 1, 1)) for i in range(new)],
        "pytorch_half_pixel": centred if new > 1 else [0],
        "half_pixel_symmetric": [each + (old - new * step) / 2 for each in centred],
    }[coordinates]


_ROUNDINGS = {
    "round_prefer_floor": lambda position: math.ceil(position - _HALF),
    "round_prefer_ceil": lambda position: math.floor(position + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def _interpolated(rows, positions, mode, a):
    positions = rows.new_tensor([float(each) for each in positions])[:, None]
    taps = positions.floor() + torch.arange(-1, 3)
    distance = (taps - positions).abs()
    if mode == "bilinear":
        weights = (1 - distance).clamp(min=0)
    else:  # Keys' kernel.
        near, far = (
            (a + 2) * distance**3 - (a + 3) * distance**2 + 1,
            a * (distance - 1) * (distance - 2) ** 2,
        )
        weights = torch.where(distance < 1, near, far)
    terms = rows[..., taps.long().clamp(0, rows.shape[-1] - 1)] * weights
    return terms.where(weights != 0, 0).sum(-1)


def _resize(
    x,
    *,
    channels_last,
    size,
    mode="nearest",
    coordinates="half_pixel",
    rounding="round_prefer_floor",
    scale=None,
    cubic_a=-0.75,
    antialias=False,
):
    if not (all(size) and x.numel()):
        return x.new_empty(*x.shape[:2], *size)
    if antialias:
        assert coordinates == "half_pixel" and not scale and (mode == "bilinear" or cubic_a == -0.5)
        return functional.interpolate(x, size, mode=mode, antialias=True)
    # PyTorch's `nearest` rounds in f32, and its other modes multiply an infinity by a weight of 0.
    fits_pytorch = coordinates in ("half_pixel", "align_corners") and not scale and cubic_a == -0.75
    if fits_pytorch and mode != "nearest" and x.isfinite().all():
        return functional.interpolate(x, size, mode=mode, align_corners=coordinates == "align_corners")
    for new, factor in zip(size, _per_axis(x, scale), strict=True):
        rows = x.movedim(2, -1)  # After both axes have had their turn, they are in order again.
        positions = _source_positions(rows.shape[-1], new, factor, coordinates)
        if mode == "nearest":
            x = rows[
                ..., torch.tensor(list(map(_ROUNDINGS[rounding], positions))).clamp(0, rows.shape[-1] - 1)
            ]
        else:
            x = _interpolated(rows, positions, mode, cubic_a)
    return x


def _transpose_of(linear, shape, g):
    """The gradient that `g` gives the input of a linear function, which has this shape."""
    x = g.new_zeros(shape, requires_grad=True)
    with torch.enable_grad():
        return torch.autograd.grad(linear(x), x, g, create_graph=g.requires_grad)[0]


def _conv_weight_gradient(x, g, *, kernel, layout="nhwc", groups=1, **attributes):
    def conv(w):
        return FUNCTIONS[f"conv{x.ndim - 2}d"](x, w, layout=layout, groups=groups, **attributes)

    axis, shape = layout.index("c"), _per_axis(x, kernel)
    shape = [g.shape[axis], *shape[: axis - 1], x.shape[axis] // groups, *shape[axis - 1 :]]
    w = g.new_zeros(shape, requires_grad=True)
    return torch.autograd.grad(conv(w), w, g, create_graph=x.requires_grad or g.requires_grad)[0]


def _taps(x, *, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    """Each window's elements, along a last axis, and which of them are inside the image."""
    kernel, stride, dilation = (_per_axis(x, each) for each in (kernel, stride or kernel, dilation))
    spans = _spans(kernel, dilation)
    window = partial(_windows, _pads(x, padding, spans, stride), spans, stride, dilation, ceil_mode)
    return window(x, 0, 0), window(torch.ones_like(x), 0, 0).bool()


def _argmax_pool(x, y, *, channels_last, dtype=None, **window):
    elements, is_inside = _taps(x, **window)
    matches = (elements == (y.movedim(-1, 1) if channels_last else y)[..., None]) & is_inside
    last_nan = elements.shape[-1] - 1 - elements.isnan().flip(-1).long().argmax(-1)
    return last_nan.where(elements.isnan().any(-1), matches.long().argmax(-1))


def _unpool(g, taps=None, *, channels_last, size, count_padding=False, **window):
    def pool(x):
        if taps is None:
            return _pool("avg", x, channels_last=channels_last, count_padding=count_padding, **window)
        chosen = taps.movedim(-1, 1) if channels_last else taps
        return _taps(x, **window)[0].gather(-1, chosen[..., None])[..., 0]

    return _transpose_of(pool, [*g.shape[:2], *_per_axis(g, size)], g)


def _resize_gradient(g, *, size, **attributes):
    return _transpose_of(partial(_resize, size=g.shape[2:], **attributes), [*g.shape[:2], *size], g)


def _channels_transposed(x, rows, columns):
    return x.unflatten(1, (rows, columns)).transpose(1, 2).flatten(1, 2)


def _depth_to_space(x, *, channels_last, block, mode="dcr"):
    if mode == "dcr":
        x = _channels_transposed(x, block**2, x.shape[1] // block**2)
    return functional.pixel_shuffle(x, block)


def _space_to_depth(x, *, channels_last, block, mode="dcr"):
    y = functional.pixel_unshuffle(x, block)
    return _channels_transposed(y, x.shape[1], block**2) if mode == "dcr" else y


_SLIDING = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": partial(_pool, "max"),
    "avg_pool": partial(_pool, "avg"),
}
FUNCTIONS = {
    **{f"{name}{rank}d": _in_any_layout(each) for name, each in _SLIDING.items() for rank in (1, 2, 3)},
    "conv_weight_gradient": _conv_weight_gradient,
    "argmax_pool": _in_any_layout(_argmax_pool),
    "unpool": _in_any_layout(_unpool),
    "resize": _in_any_layout(_resize),
    "resize_gradient": _in_any_layout(_resize_gradient),
    "depth_to_space": _in_any_layout(_depth_to_space),
    "space_to_depth": _in_any_layout(_space_to_depth),
}
