"""Random weights whose layers are in fp8, in the format of compressed-tensors."""

import math
from functools import cached_property

import torch
from torch import Tensor

from benchmarks.measure.generation.checkpoint import Checkpoint, fill_with

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_SCHEME = {
    "weights": _FP8 | {"strategy": "channel"},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
#: The standard deviation of the codes. The largest of the block then comes near to fp8's limit.
_CODE_SIZE = 64


class Fp8Checkpoint(Checkpoint):
    #: The judge's activations are not rounded. Rounding them to fp8 moves a logit by about 0.4.
    most_shortfall = 1.5

    @property
    def config(self) -> dict[str, object]:
        method = {"quant_method": "compressed-tensors", "format": "float-quantized"}
        return super().config | {"quantization_config": method | {"config_groups": {"group_0": _SCHEME}}}

    @property
    def entries(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        entries = super().entries
        for name, shape in self.model.shapes.items():
            if _is_coded(name):
                entries[name] = shape, torch.float8_e4m3fn
                entries[f"{name}_scale"] = (shape[0], 1), torch.bfloat16
        return entries

    def weight(self, name: str) -> Tensor:
        if not _is_coded(name):
            return super().weight(name)
        codes = self._codes.new_empty(self.model.shapes[name])
        self._fill(name, codes)
        return codes.float() * self._scales(len(codes))

    @cached_property
    def _codes(self) -> Tensor:
        return (self.block.float() * math.sqrt(self.model.width) * _CODE_SIZE).to(torch.float8_e4m3fn)

    def _scales(self, rows: int) -> Tensor:
        sizes = 1 + (torch.arange(rows, device=self.block.device) % 5 - 2) / 16
        return (sizes[:, None] / math.sqrt(self.model.width) / _CODE_SIZE).bfloat16()

    def _fill(self, name: str, weight: Tensor) -> None:
        if _is_coded(name):
            fill_with(self._codes, name, weight)
        elif name.endswith("_scale"):
            weight.copy_(self._scales(len(weight)))
        else:
            super()._fill(name, weight)


def _is_coded(name: str) -> bool:
    return name.endswith("_proj.weight")
