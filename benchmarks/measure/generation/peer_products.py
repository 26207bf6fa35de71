"""The peer's matrices at 16, 8 and 4 bits. Each is called on one row, and gives back its rounded values."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_GROUP = 128
#: Tiles of 16 along K that are packed together: 8 gives the kernel its widest loads.
_INNER_K_TILES = 8


@dataclass(frozen=True)
class Plain:
    weight: Tensor

    @classmethod
    def pack(cls, weight: Tensor) -> "Plain":
        return cls(weight)

    @staticmethod
    def rounded(weight: Tensor) -> Tensor:
        return weight

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


@dataclass(frozen=True)
class Int8:
    """A scale for each row. Inductor widens the bytes inside the product's kernel."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def pack(cls, weight: Tensor) -> "Int8":
        scales = weight.abs().amax(dim=1) / 127
        return cls((weight.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8), scales)

    @classmethod
    def rounded(cls, weight: Tensor) -> Tensor:
        packed = cls.pack(weight)
        return packed.codes * packed.scales[:, None].float()

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.codes.to(x.dtype)) * self.scales


@dataclass(frozen=True)
class Int4:
    """A weight is `(code - 8) * scale + zero`, with a scale and a zero for each group."""

    codes: Tensor
    #: `[groups, rows, 2]`
    scales_and_zeros: Tensor

    @classmethod
    def pack(cls, weight: Tensor) -> "Int4":
        codes, scales, zeros = _in_groups(weight)
        codes = codes.flatten(1)
        if weight.is_cuda:
            pairs = codes[:, 0::2] * 16 + codes[:, 1::2]
            packed = torch.ops.aten._convert_weight_to_int4pack(pairs.contiguous(), _INNER_K_TILES)
        else:
            packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), _INNER_K_TILES)
        return cls(packed, torch.cat([scales, zeros], dim=2).transpose(0, 1).contiguous())

    @staticmethod
    def rounded(weight: Tensor) -> Tensor:
        codes, scales, zeros = _in_groups(weight)
        return ((codes.float() - 8) * scales + zeros).flatten(1)

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return torch.ops.aten._weight_int4pack_mm(x, self.codes, _GROUP, self.scales_and_zeros)
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.codes, _GROUP, self.scales_and_zeros)


def _in_groups(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = weight.float().unflatten(1, (-1, _GROUP))
    low, high = torch.aminmax(groups, dim=2, keepdim=True)
    scales = ((high - low) / 15).to(weight.dtype)
    zeros = (low + 8 * scales.float()).to(weight.dtype)
    return ((groups - zeros) / scales + 8).round().clamp(0, 15).to(torch.uint8), scales, zeros


Product = Plain | Int8 | Int4
PRODUCTS: dict[int, type[Product]] = {16: Plain, 8: Int8, 4: Int4}
