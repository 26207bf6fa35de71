"""Random weights in bf16, made as fast as memory can be filled: every matrix repeats one random block."""

import json
import math
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

import dynfuse
from benchmarks.measure.generation.reference import MOST_SHORTFALL
from benchmarks.measure.generation.sizes import Model
from benchmarks.rows.samples import as_array, as_tensor
from dynfuse.runtime.compilation.workers import usable_cores

#: That of `quantized`. Every row starts on a group of the block, so rounding the block rounds them all.
_GROUP = 32
#: A prime above any matrix's number of rows, so that no two rows are equal.
_GROUPS = 131_071
#: The one word that the checkpoint's tokenizer knows.
WORD = "word"
_DTYPES = {torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3"}
_TOKENIZER = {
    "version": "1.0",
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {WORD: 0}, "unk_token": WORD},
}


@dataclass(frozen=True)
class Checkpoint:
    """The same values in every process and on every device."""

    most_shortfall: ClassVar[float] = MOST_SHORTFALL

    model: Model
    block: Tensor
    #: Weights that stand in place of the drawn ones.
    given: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def draw(cls, model: Model) -> Self:
        block = torch.randn(_GROUPS * _GROUP, generator=torch.Generator().manual_seed(0))
        return cls(model, (block / math.sqrt(model.width)).bfloat16())

    def to(self, place: str) -> "Checkpoint":
        return replace(self, block=self.block.to(place))

    def rounded(self, bits: int) -> "Checkpoint":
        """With the values that the NumPy reference of `quantized` gives."""
        spec = {
            "tensors": {"block": {"constant": True}, "rounded": {}},
            "operators": [f"rounded = quantized(block, bits={bits})"],
        }
        outputs = dynfuse.run_reference(spec, constants={"block": as_array(self.block.view(-1, _GROUP))})
        return replace(self, block=as_tensor(outputs["rounded"].copy()).flatten().to(self.block.device))

    def weight(self, name: str) -> Tensor:
        if name in self.given:
            return self.given[name].to(self.block.device)
        weight = self.block.new_empty(self.model.shapes[name])
        self._fill(name, weight)
        return weight

    @property
    def config(self) -> dict[str, object]:
        return self.model.config

    @property
    def entries(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {name: (shape, torch.bfloat16) for name, shape in self.model.shapes.items()}

    def write(self, folder: Path) -> None:
        """As transformers would. The safetensors package would copy everything twice."""
        header, size = {}, 0
        for name, (shape, dtype) in self.entries.items():
            end = size + dtype.itemsize * math.prod(shape)
            header[name], size = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": (size, end)}, end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(_TOKENIZER), encoding="utf-8")
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        path = folder / "model.safetensors"
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        data = torch.from_numpy(np.memmap(path, np.uint8, "r+", offset=8 + len(text), shape=size))
        weights = [
            data[slice(*entry["data_offsets"])].view(dtype).view(shape)
            for entry, (shape, dtype) in zip(header.values(), self.entries.values(), strict=True)
        ]
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(self._fill, header, weights))

    def _fill(self, name: str, weight: Tensor) -> None:
        seed = zlib.crc32(name.encode())
        if weight.ndim == 1:
            # A larger input sharpens attention, which would otherwise average its values to almost nothing.
            mean = 1.25 if "input_layernorm" in name else 1
            weight.copy_(mean + torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) / 8)
            return
        fill_with(self.block, name, weight)


def fill_with(block: Tensor, name: str, weight: Tensor) -> None:
    rest, start = weight.view(-1), zlib.crc32(name.encode()) % _GROUPS * _GROUP
    while len(rest):
        piece = block[start : start + len(rest)]
        rest[: len(piece)] = piece
        rest, start = rest[len(piece) :], 0


@contextmanager
def folder_for(models: Iterable[Model]) -> Iterator[Path]:
    """A temporary folder for these models' checkpoints: in memory, if they fit there."""
    nbytes = sum(2 * model.parameters for model in models)
    memory = Path("/dev/shm")
    fits = memory.is_dir() and shutil.disk_usage(memory).free > 1.1 * nbytes
    with tempfile.TemporaryDirectory(dir=memory if fits else None) as folder:
        yield Path(folder)
