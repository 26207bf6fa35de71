"""Random numbers, by the manual's recipe. PyTorch's own Philox can't be given a counter."""

import hashlib
import math
import struct

import torch

_WORD = 2**32 - 1


def _uniform_words(counter, shape, identity):
    """`identity` is "SEED/NAME". Words are held in i64, whose products wrap to the right 64 bits."""
    shape = [shape] if isinstance(shape, int) else list(shape)
    key_low, key_high = struct.unpack_from("<II", hashlib.sha256(identity.encode()).digest())
    alone = shape if counter.numel() == 1 else shape[1:]
    position = torch.arange(math.prod(alone)).reshape(alone)
    counter = counter.reshape([] if counter.numel() == 1 else [-1] + [1] * len(alone))
    a, b, c, d = position & _WORD, position >> 32, counter & _WORD, counter >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = second >> 32 & _WORD ^ b ^ key_low, first >> 32 & _WORD ^ d ^ key_high
        b, d = second & _WORD, first & _WORD
        key_low, key_high = key_low + 0x9E3779B9 & _WORD, key_high + 0xBB67AE85 & _WORD
    return [((word >> 9).double() + 0.5) / 2**23 for word in (a, b)]


def _normal(counter, shape, identity):
    u, v = _uniform_words(counter, shape, identity)
    return (-2 * u.log()).sqrt() * torch.cos(2 * math.pi * (v - 0.5))


def _dropout(x, counter, identity, rate=0.5):
    is_kept = _uniform_words(counter, x.shape, identity)[0].float() >= rate
    return x * is_kept / (1 - rate if rate < 1 else 1)


FUNCTIONS = {
    "dropout": _dropout,
    "random_uniform": lambda counter, shape, identity: _uniform_words(counter, shape, identity)[0],
    "random_normal": _normal,
}
