"""What both sides of a row of batched generation are given."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from benchmarks.measure.generation.sizes import Model
from benchmarks.rows.batches import BatchRow


@dataclass(frozen=True)
class Trial:
    row: BatchRow
    sizes: Mapping[str, int]
    #: Where the checkpoints have been written.
    checkpoints: Path
    device_type: str
    machine: str
    details: Path

    @property
    def model(self) -> Model:
        return Model(**{field.name: self.sizes[field.name] for field in fields(Model)})

    @property
    def folder(self) -> Path:
        return self.checkpoints / self.row.model

    @property
    def place(self) -> str:
        """PyTorch's name for the device."""
        return "cuda" if self.device_type == "gpu" else "cpu"
