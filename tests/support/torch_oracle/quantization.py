"""Quantised weights, by the manual's recipe, a group at a time."""

import torch

_PEAK_CODES = {8: [127], 4: [7, 7.3, 7.6, 7.8, 8, 8.2, 8.45, 8.8]}


def _rounded_groups(values, bits):
    top = 2 ** (bits - 1)
    flip = torch.where(values.amax(-1, True) < -values.amin(-1, True), 1.0, -1.0)
    peak = values.abs().amax(-1, True)
    most = torch.where(peak > 65504, 255 * 2.0**120 / top, 255 * 2.0**8 / top)
    scales = torch.stack(
        [(peak * (1 / code)).clamp(min=2.0**-100).minimum(most) for code in _PEAK_CODES[bits]]
    )
    scales = scales.bfloat16().float()
    flipped = values * flip
    tried = (flipped.double() / scales + 0.5).floor().clamp(-top, top - 1).float() * scales
    unit = (0x7F000000 - scales[0].view(torch.int32)).view(torch.float32)
    errors = (((tried - flipped) * unit * (flipped * unit)).square() * 2**20).long().sum(-1, True)
    best = tried.take_along_dim(errors.argmin(0, True), 0)[0]
    return torch.where(peak.isfinite(), best * flip, torch.nan)


def _reciprocal(x):
    near = (0x7F000000 - x.view(torch.int32)).view(torch.float32)
    near = near * (2 - x * near)
    return near * (2 - x * near)


def _rounded_with_offsets(values, importance, bits, group):
    top, least = 2 ** (bits - 1), 2.0**-100
    shares = importance.nan_to_num(0).clamp(0, 1 / least)
    shares = shares * _reciprocal(shares.amax(-1, True) + least) * 2.0 ** (22 - group.bit_length())
    peak = values.abs().amax(-1, True)
    limit = torch.where(peak > 65504, 7 * 2.0**125, 7 * 2.0**13)
    limited = values.clamp(-limit, limit)
    low, high = limited.amin(-1, True) / 2, limited.amax(-1, True) / 2
    middle, step = high + low, (high - low) * (2 / (2 * top - 1)) + least
    tried, errors = [], []
    for stretch in 1 + torch.tensor([[-2], [1], [4], [7]]) / (16 * top):
        for shift in (-25 / 32, -19 / 32, -13 / 32, -7 / 32):
            exact = ((limited - middle) * _reciprocal(step)).half().float() * stretch + shift
            miss = exact - (exact + 0.5).floor().clamp(-top, top - 1)
            total = (miss * miss * shares).round().sum(-1, True)
            errors.append((total * _reciprocal(stretch) * _reciprocal(stretch)).floor())
            scale = step * _reciprocal(stretch)
            scale, offset = scale.bfloat16().float(), (middle - shift * scale).bfloat16().float()
            tried.append(
                ((values - offset).double() / scale + 0.5).floor().clamp(-top, top - 1) * scale + offset
            )
    best = torch.stack(tried).take_along_dim(torch.stack(errors).argmin(0, True), 0)[0]
    return torch.where(peak.isfinite(), best, torch.nan)


def _quantized(w, importance=None, bits=8, group=32, offsets=False):
    if bits == 16 or not w.numel():
        return w
    if offsets:
        importance = torch.ones(w.shape[-1]) if importance is None else importance
        groups = zip(*(each.detach().float().split(group, -1) for each in (w, importance)), strict=True)
        return torch.cat([_rounded_with_offsets(*each, bits, min(group, w.shape[-1])) for each in groups], -1)
    return torch.cat(
        [_rounded_groups(each, bits) for each in w.detach().float().split(group, -1)], -1
    ).double()


_BYTE_FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def _spread(factor, q, axis, group):
    if factor.numel() == 1:
        return factor.reshape(())
    if group:
        return factor.repeat_interleave(group, axis).narrow(axis, 0, q.shape[axis])
    return factor.reshape([-1] + [1] * (q.ndim - 1 - axis % q.ndim))


def _quantize(x, scale, zero=None, axis=-1, group=None, to="i8"):
    steps = x.detach().float() / _spread(scale.detach(), x, axis, group).float()
    if to in _BYTE_FLOATS:
        most = torch.finfo(_BYTE_FLOATS[to]).max
        return (
            steps.clamp(-most, most).to(_BYTE_FLOATS[to]).view(torch.uint8).masked_fill(steps.isnan(), 0x7F)
        )
    dtype = {"i8": torch.int8, "u8": torch.uint8}[to]
    limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    point = 0 if zero is None else _spread(zero, x, axis, group).clamp(*limits)
    return (steps.round().nan_to_num() + point).clamp(*limits).to(dtype)


def _dequantize(q, scale, zero=None, offset=None, axis=-1, group=None, format="int", to=None):
    if format == "int4":
        q = (q.long() + 8) % 16 - 8
    elif format != "int":
        q = q.to(torch.uint8).view(_BYTE_FLOATS[format]).double()

    def spread(factor):
        return _spread(factor, q, axis, group)

    scaled = (q if zero is None else q - spread(zero)) * spread(scale).double()
    return scaled if offset is None else scaled + spread(offset)


FUNCTIONS = {"quantized": _quantized, "quantize": _quantize, "dequantize": _dequantize}
