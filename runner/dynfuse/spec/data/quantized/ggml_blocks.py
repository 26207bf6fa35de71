"""The block formats of GGUF's tensors. Each function takes a flat array of blocks, and keeps their order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.quantized.bit_fields import bit_fields
from dynfuse.spec.data.quantized.packing import Packing, Part


def _nibbles(blocks: Array) -> Array:
    return bit_fields(blocks["low"], 4, run=16)


def _five_bits(blocks: Array) -> Array:
    return np.asarray(_nibbles(blocks) | np.unpackbits(blocks["high"], bitorder="little") * 16)


def _k_nibbles(blocks: Array) -> Array:
    return bit_fields(blocks["low"], 4, run=32)


def _k_five_bits(blocks: Array) -> Array:
    return np.asarray(_k_nibbles(blocks) | bit_fields(blocks["high"], 1, run=32) * 16)


def _k_six_bits(blocks: Array) -> Array:
    return np.asarray(bit_fields(blocks["low"], 4, run=64) | bit_fields(blocks["high"], 2, run=32) * 16)


def _eight_bits(blocks: Array) -> Array:
    return np.asarray(blocks["signed"].view(np.uint8) ^ 128)


def _own_scale(blocks: Array) -> Array:
    return blocks["scale"]


def _own_minimum(blocks: Array) -> Array:
    return blocks["minimum"]


def _k_factors(blocks: Array, first: int, shift: int) -> Array:
    """Eight of 6 bits. Four have a byte each, whose top two bits complete the nibbles of the other four."""
    own, nibbles = blocks["factors"][:, first : first + 4], blocks["factors"][:, 8:] >> shift & 15
    return np.concatenate([own & 63, nibbles | own >> 6 << 4], axis=1)


def _k_scales(blocks: Array) -> Array:
    return np.asarray(blocks["scale"].astype(np.float32)[:, None] * _k_factors(blocks, 0, 0))


def _k_minimums(blocks: Array) -> Array:
    return np.asarray(-blocks["minimum"].astype(np.float32)[:, None] * _k_factors(blocks, 4, 4))


def _k_signed_scales(blocks: Array) -> Array:
    return np.asarray(blocks["scale"].astype(np.float32)[:, None] * blocks["factors"])


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `code * scale + minimum`. Without a minimum, the middle code stands for 0."""

    fields: list[tuple[Any, ...]]
    bits: int
    codes: Callable[[Array], Array]
    scales: Callable[[Array], Array] = _own_scale
    minimums: Callable[[Array], Array] | None = None
    group: int = 32

    def packing(self, shape: Shape, is_transposed: bool) -> Packing:
        dtype = DType.F32 if self.minimums or self.scales is not _own_scale else DType.F16
        parts = (Part.OFFSET,) if self.minimums else ()
        return Packing(shape, 4 if self.bits == 4 else 8, self.group, dtype, parts, is_transposed)

    def part(self, part: Part, content: Array) -> Array:
        blocks, middle = content.reshape(-1).view(self.fields), 1 << self.bits - 1
        if part is Part.CODES:
            return np.asarray(self.codes(blocks) - middle).view(np.int8)
        if part is Part.SCALE:
            return self.scales(blocks)
        assert self.minimums
        return np.asarray(self.minimums(blocks) + self.scales(blocks).astype(np.float32) * middle)


_SCALE, _MINIMUM, _FACTORS = ("scale", "<f2"), ("minimum", "<f2"), ("factors", "u1", 12)
_LOW, _HIGH, _K_LOW = ("low", "u1", 16), ("high", "u1", 4), ("low", "u1", 128)

BLOCK_FORMATS = {
    "Q4_0": BlockFormat([_SCALE, _LOW], 4, _nibbles),
    "Q4_1": BlockFormat([_SCALE, _MINIMUM, _LOW], 4, _nibbles, minimums=_own_minimum),
    "Q5_0": BlockFormat([_SCALE, _HIGH, _LOW], 5, _five_bits),
    "Q5_1": BlockFormat([_SCALE, _MINIMUM, _HIGH, _LOW], 5, _five_bits, minimums=_own_minimum),
    "Q8_0": BlockFormat([_SCALE, ("signed", "i1", 32)], 8, _eight_bits),
    "Q4_K": BlockFormat([_SCALE, _MINIMUM, _FACTORS, _K_LOW], 4, _k_nibbles, _k_scales, _k_minimums),
    "Q5_K": BlockFormat(
        [_SCALE, _MINIMUM, _FACTORS, ("high", "u1", 32), _K_LOW], 5, _k_five_bits, _k_scales, _k_minimums
    ),
    "Q6_K": BlockFormat(
        [_K_LOW, ("high", "u1", 64), ("factors", "i1", 16), _SCALE],
        6,
        _k_six_bits,
        _k_signed_scales,
        group=16,
    ),
}
