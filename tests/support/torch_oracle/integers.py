"""Dtypes, casts and division, where the manual defines what PyTorch leaves undefined."""

import torch

DTYPES = {
    "bool": torch.bool,
    "bf16": torch.bfloat16,
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
I64 = torch.iinfo(torch.int64)


def signed(number):
    """The i64 with the same bits as a u64. Other numbers stay."""
    return number - 2**64 if isinstance(number, int) and number > I64.max else number


def cast(x, to, overflow="saturate"):
    dtype = DTYPES[to]
    if dtype.is_floating_point or torch.bool in (dtype, x.dtype):
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    if not x.is_floating_point():
        return x if overflow == "wrap" else x.clamp(limits.min, min(limits.max, I64.max))
    # The greatest i64 or u64 is no f64, so it can't be clamped to.
    overflows = x >= float(limits.max)
    inside = x.nan_to_num(0).clamp(min=limits.min).masked_fill(overflows, 0)
    return inside.to(dtype).long().masked_fill(overflows, signed(limits.max))


def dividing(function):
    """PyTorch refuses an integer divisor of 0, and the processor traps on the least i64 over -1."""

    def guarded(a, b):
        if a.is_floating_point():
            return function(a, b)
        # Wrapped, the least i64 is its own negation, so dividing it by 1 gives the same.
        traps = (b == 0) | ((a == I64.min) & (b == -1))
        return torch.where(b == 0, 0, function(a, torch.where(traps, 1, b)))

    return guarded
