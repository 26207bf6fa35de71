"""The operators that differ on u64, for which PyTorch has no arithmetic. Its upper half is negative here."""

from functools import partial

import torch

from tests.support.torch_oracle.integers import DTYPES, I64, cast
from tests.support.torch_oracle.operators import FUNCTIONS


def _flipped(x):
    """Flipping the top bit turns the order of u64 into that of i64, and back."""
    return x ^ I64.min


def _comparing(name):
    return lambda *inputs, **attributes: FUNCTIONS[name](*map(_flipped, inputs), **attributes)


def _selecting(name):
    return lambda *inputs, **attributes: _flipped(_comparing(name)(*inputs, **attributes))


def _ranked(name, x, **attributes):
    values, positions = _comparing(name)(x, **attributes)
    return _flipped(values), positions


def _clamp(x, **bounds):
    return _selecting("clamp")(x, **{key: bound + I64.min for key, bound in bounds.items()})


def _scattering(name, x, indices, values, reduce="none", **attributes):
    if reduce not in ("max", "min"):
        return FUNCTIONS[name](x, indices, values, reduce=reduce, **attributes)
    return _flipped(FUNCTIONS[name](_flipped(x), indices, _flipped(values), reduce=reduce, **attributes))


def _halved(x):
    return (x >> 1) & I64.max


def _quotient(a, b):
    # Twice the quotient of half of `a` falls short by at most 1.
    estimate = torch.where(b > 0, _halved(a) // b.clamp(min=1) * 2, 0)
    return torch.where(b == 0, 0, estimate + _comparing("ge")(a - estimate * b, b))


def _remainder(a, b):
    return torch.where(b == 0, 0, a - _quotient(a, b) * b)


def _cast(x, to, overflow="saturate"):
    if DTYPES[to].is_floating_point or to in ("u64", "bool") or overflow == "wrap":
        return x.to(torch.uint64).to(DTYPES[to])
    return cast(torch.where(x < 0, I64.max, x), to)


U64_FUNCTIONS = {
    **{name: _comparing(name) for name in ("lt", "le", "gt", "ge", "argmax", "argmin")},
    **{name: _selecting(name) for name in ("minimum", "maximum", "min", "max")},
    **{name: _selecting(name) for name in ("max_pool1d", "max_pool2d", "max_pool3d")},
    **dict.fromkeys(["floor_div", "trunc_div"], _quotient),
    **dict.fromkeys(["mod", "fmod"], _remainder),
    **dict.fromkeys(["abs", "relu"], torch.clone),
    "prelu": lambda x, slope: torch.broadcast_tensors(x, slope)[0],
    "sign": lambda x: (x != 0).long(),
    "l1_norm": FUNCTIONS["sum"],
    "pow": lambda a, b: (a * a) ** _halved(b) * a ** (b & 1),
    "shift_right": lambda a, b: torch.where(b == 0, a, _halved(a) >> (b - 1)),
    "clamp": _clamp,
    **{name: partial(_ranked, name) for name in ("sort", "top_k")},
    **{name: partial(_scattering, name) for name in ("scatter_elements", "scatter_nd")},
    "cast": _cast,
}
