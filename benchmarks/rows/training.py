"""The training rows. Each is a spec under specs/scoreboard/training/."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.rows.table import SPECS
from dynfuse.spec import Definition, Spec, read_document


@dataclass(frozen=True)
class TrainingRow:
    name: str
    cpu_batch: int

    @property
    def path(self) -> Path:
        return SPECS / "training" / f"{self.name}.yaml"

    def own_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Those that its spec has, so that one set can shrink every row."""
        known = Definition(read_document(self.path)).parts.params
        return {name: value for name, value in params.items() if name in known}

    def params_on(self, device_type: str) -> dict[str, Any]:
        return {"batch": self.cpu_batch, "precision": "f32"} if device_type == "cpu" else {}

    def untrained(self, params: Mapping[str, Any]) -> Spec:
        """Without `train`, for its params, its batch and the weights that it starts from."""
        return Definition(read_document({"include": str(self.path)}), params).resolve()


TRAINING_ROWS = {
    row.name: row
    for row in (
        TrainingRow("mlp", cpu_batch=256),
        TrainingRow("small_gpt", cpu_batch=2),
        TrainingRow("gpt2", cpu_batch=1),
        TrainingRow("cifar", cpu_batch=16),
        TrainingRow("resnet50", cpu_batch=4),
    )
}
