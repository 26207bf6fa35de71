"""What every contender of a training row is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.rows.training import TrainingRow


@dataclass(frozen=True)
class Trial:
    row: TrainingRow
    params: Mapping[str, Any]
    device_type: str
    machine: str
    #: How many steps' losses are kept.
    steps: int
    target: str | None = None

    @property
    def place(self) -> str:
        """PyTorch's name for the device."""
        return "cuda" if self.device_type == "gpu" else "cpu"
