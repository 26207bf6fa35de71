"""The scoreboard's rows. Each is the spec of the same name under specs/scoreboard/."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError, suggestion
from dynfuse.spec import Definition, Spec, read_document

ROOT = Path(__file__).parent.parent
SPECS = ROOT / "specs" / "scoreboard"
GROUPS = {"main": SPECS, "variants": SPECS / "variants", "cpu": SPECS / "cpu"}


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    #: The function in definitions.py that computes the same.
    definition: str
    #: The ratio to reach: tuned in the main group, and with default configurations in the others.
    goal: float
    #: Whether torch.compile's max-autotune mode is a peer too.
    autotune: bool = False

    @property
    def path(self) -> Path:
        return GROUPS[self.group] / f"{self.name}.yaml"

    def load(self, params: Mapping[str, Any] | None = None) -> Spec:
        """Params that this row's spec lacks are ignored, so that one set can shrink every row."""
        document = read_document(self.path)
        known = Definition(document).parts.params
        return Definition(
            document, {name: value for name, value in (params or {}).items() if name in known}
        ).resolve()


ROWS = {
    row.name: row
    for row in (
        Row("chain", "main", "chain", 0.97, autotune=True),
        Row("bias_gelu", "main", "bias_gelu", 1.0, autotune=True),
        Row("softmax", "main", "softmax", 0.97, autotune=True),
        Row("add_layernorm", "main", "add_layernorm", 0.97, autotune=True),
        Row("depthwise", "main", "depthwise", 1.4, autotune=True),
        Row("matmul_f16", "main", "matmul_transposed", 0.9),
        Row("matmul_f32", "main", "matmul", 0.85),
        Row("linear_gelu", "main", "linear_gelu", 1.1),
        Row("conv_residual", "main", "conv_residual", 1.0),
        Row("attention", "main", "attention", 0.85),
        Row("resnet50_b64", "main", "resnet50", 1.0),
        Row("resnet50_b1", "main", "resnet50", 0.8),
        Row("mobilenetv2_b64", "main", "mobilenetv2", 1.2),
        Row("bert_b32", "main", "bert", 1.0),
        Row("chain_odd", "variants", "chain", 0.7),
        Row("softmax_short", "variants", "softmax", 0.7),
        Row("softmax_long", "variants", "softmax", 0.7),
        Row("add_layernorm_bf16", "variants", "add_layernorm", 0.7),
        Row("depthwise_5x5", "variants", "depthwise", 0.7),
        Row("matmul_ragged", "variants", "matmul_transposed", 0.7),
        Row("matmul_skinny", "variants", "matmul_transposed", 0.7),
        Row("conv_strided", "variants", "conv_residual", 0.7),
        Row("attention_causal", "variants", "attention", 0.7),
        Row("resnet50_nchw", "variants", "resnet50", 0.7),
        Row("chain_cpu", "cpu", "chain", 3),
        Row("softmax_cpu", "cpu", "softmax", 3),
        Row("add_layernorm_cpu", "cpu", "add_layernorm", 3),
        Row("resnet18_b1", "cpu", "resnet18", 0.7),
        Row("resnet18_b16", "cpu", "resnet18", 0.7),
    )
}


def select(names: Sequence[str]) -> list[Row]:
    """Rows by their own names or their groups'."""
    chosen: list[Row] = []
    for name in names:
        matches = [row for row in ROWS.values() if name in (row.name, row.group)]
        if not matches:
            raise SpecError(f"unknown row '{name}'{suggestion(name, [*ROWS, *GROUPS])}")
        chosen += matches
    return list(dict.fromkeys(chosen))
