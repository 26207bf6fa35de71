"""What both sides of a row of batched generation are given."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from benchmarks.measure.batches.fp8_checkpoint import Fp8Checkpoint
from benchmarks.measure.generation.checkpoint import Checkpoint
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
        return self.checkpoints / f"{self.row.model}{'_fp8' * self.row.is_fp8}"

    def checkpoint(self) -> Checkpoint:
        """That of dynfuse's side."""
        return (Fp8Checkpoint if self.row.is_fp8 else Checkpoint).draw(self.model)

    @property
    def place(self) -> str:
        """PyTorch's name for the device."""
        return "cuda" if self.device_type == "gpu" else "cpu"
