"""The scoreboard's rows. Each is a spec under specs/scoreboard/, an imported network or a size of Llama."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError, suggestion
from dynfuse.spec import Definition, Spec, read_document

ROOT = Path(__file__).parents[2]
SPECS = ROOT / "specs" / "scoreboard"
LLAMA = ROOT / "specs" / "examples" / "llama.yaml"
#: With the geometric mean to reach, if there is one.
GROUPS = {
    "main": 1.35,
    "variants": None,
    "imported": 1.45,
    "everyday": 1.1,
    "8bit": None,
    "generation": 1.25,
    "cpu": None,
}
#: The products, attention and networks that are also timed with other cards' limits, and with `portable`.
_ON_OTHER_CARDS = (
    *("matmul_f16", "matmul_f32", "matmul_ragged", "linear_gelu", "conv_residual"),
    *("attention", "attention_causal", "attention_256"),
    *("resnet50_b64", "resnet50_b1", "mobilenetv2_b64", "bert_b32", "bert_b1"),
)
_MISTRAL = {
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
}
_STEP = {"bits": 16, "keys": 512, "context": 1024}
_135M = dict(_STEP, layers=30, width=576, heads=9, key_heads=3, hidden_width=1536, vocabulary=49152)
_1B = dict(_STEP, layers=16, width=2048, heads=32, key_heads=8, hidden_width=8192, vocabulary=128256)
_8B = dict(_STEP, layers=32, width=4096, heads=32, key_heads=8, hidden_width=14336, vocabulary=128256)


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    #: The function in one of the torch_*.py files that computes the same, or the library's model.
    definition: str
    #: The ratio to reach with default configurations.
    goal: float
    #: Whether torch.compile's max-autotune mode is a peer too.
    autotune: bool = False
    #: Rows that are parts of one kind of work count once, by their geometric mean.
    part_of: str | None = None
    #: The row whose peers it is timed against, if its own definition only checks it.
    peers_of: str | None = None
    #: Of an imported network's input and configuration, or of a generation row's model and step.
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)

    @property
    def kind(self) -> str:
        return self.part_of or self.name

    def path(self, exports: Path | None = None) -> Path:
        """An imported network's spec is in the folder that it was exported to."""
        if self.group == "generation":
            return LLAMA
        folder = {"main": SPECS, "imported": exports}.get(self.group, SPECS / self.group)
        assert folder
        return folder / f"{self.name}.yaml"

    def load(self, params: Mapping[str, Any] | None = None, exports: Path | None = None) -> Spec:
        """Params that this row's spec lacks are ignored, so that one set can shrink every row."""
        document = read_document(self.path(exports))
        known = Definition(document).parts.params
        return Definition(
            document, {name: value for name, value in (params or {}).items() if name in known}
        ).resolve()


ROWS = {
    row.name: row
    for row in (
        Row("chain", "main", "chain", 0.98, autotune=True),
        Row("bias_gelu", "main", "bias_gelu", 1.08, autotune=True),
        Row("softmax", "main", "softmax", 0.98, autotune=True),
        Row("add_layernorm", "main", "add_layernorm", 0.98, autotune=True),
        Row("depthwise", "main", "depthwise", 2.2, autotune=True),
        Row("matmul_f16", "main", "matmul_transposed", 1.0),
        Row("matmul_f32", "main", "matmul", 1.0),
        Row("linear_gelu", "main", "linear_gelu", 1.5),
        Row("conv_residual", "main", "conv_residual", 1.5),
        Row("attention", "main", "attention", 1.0),
        Row("resnet50_b64", "main", "resnet50", 1.6),
        Row("resnet50_b1", "main", "resnet50", 2.1),
        Row("mobilenetv2_b64", "main", "mobilenetv2", 1.95),
        Row("mobilenetv2_b1", "main", "mobilenetv2", 2.3),
        Row("bert_b32", "main", "bert", 1.22),
        Row("bert_b1", "main", "bert", 1.4),
        Row("chain_odd", "variants", "chain", 0.95),
        Row("softmax_short", "variants", "softmax", 0.95),
        Row("softmax_long", "variants", "softmax", 0.95),
        Row("add_layernorm_bf16", "variants", "add_layernorm", 0.95),
        Row("depthwise_5x5", "variants", "depthwise", 0.95),
        Row("matmul_ragged", "variants", "matmul_transposed", 0.95),
        Row("matmul_skinny", "variants", "matmul_transposed", 0.95),
        Row("conv_strided", "variants", "conv_residual", 0.95),
        Row("attention_causal", "variants", "attention", 0.95),
        Row("resnet50_nchw", "variants", "resnet50", 0.95),
        Row("regnety_040", "imported", "regnety_040", 1.1, sizes={"batch": 32}),
        Row("inception_v3", "imported", "inception_v3", 1.1, sizes={"batch": 32}),
        Row("densenet169", "imported", "densenet169", 1.1, sizes={"batch": 32}),
        Row("resnext101_32x4d", "imported", "resnext101_32x4d", 1.1, sizes={"batch": 32}),
        Row("efficientnet_b0", "imported", "efficientnet_b0", 1.1, sizes={"batch": 1}),
        Row("deit_small", "imported", "deit_small_patch16_224", 1.1, sizes={"batch": 1}),
        Row("roberta_base", "imported", "roberta", 1.1, sizes={"batch": 1, "length": 96}),
        Row("mistral_4_layers", "imported", "mistral", 1.1, sizes={"batch": 2, "length": 1024, **_MISTRAL}),
        Row("sort_rows", "everyday", "sort", 0.9, part_of="sort"),
        Row("sort_long", "everyday", "sort", 0.9, part_of="sort"),
        Row("top_k_vocabulary", "everyday", "top_k", 0.9, part_of="top_k"),
        Row("top_k_experts", "everyday", "top_k", 0.9, part_of="top_k"),
        Row("scan_rows", "everyday", "scan", 0.9, part_of="scan"),
        Row("scan_columns", "everyday", "scan", 0.9, part_of="scan"),
        Row("scan_long", "everyday", "scan", 0.9, part_of="scan"),
        Row("deep_product", "everyday", "deep_product", 0.9),
        Row("cross_entropy", "everyday", "cross_entropy", 0.9),
        Row("lennard_jones", "everyday", "lennard_jones", 0.9, part_of="pairwise"),
        Row("nearest_centre", "everyday", "nearest_centre", 0.9, part_of="pairwise"),
        Row("conv2d_nchw", "everyday", "conv2d", 0.9, part_of="caller_nchw"),
        Row("conv3d_ncdhw", "everyday", "conv3d", 0.9, part_of="caller_nchw"),
        Row("decode_long", "everyday", "attention", 0.9, part_of="decode_attention"),
        Row("decode_grouped", "everyday", "attention", 0.9, part_of="decode_attention"),
        Row("variance", "everyday", "variance", 0.9),
        Row("group_norm_block", "everyday", "group_norm_block", 0.9),
        Row("attention_256", "everyday", "attention", 0.9, part_of="attention_wide"),
        Row("attention_f32", "everyday", "attention", 0.9, part_of="attention_wide"),
        Row("stencil", "everyday", "stencil", 0.9),
        Row("matmul_fp8", "8bit", "matmul_fp8", 1.0),
        Row("matmul_int8", "8bit", "matmul_int8", 1.5),
        Row("resnet50_int8", "8bit", "resnet50_int8", 2.3, peers_of="resnet50_b64"),
        Row("135m", "generation", "llama", 1.2, sizes=_135M),
        Row("1b", "generation", "llama", 1.15, sizes=_1B),
        Row("1b_8bit", "generation", "llama", 1.25, sizes=_1B | {"bits": 8}),
        Row("1b_4bit", "generation", "llama", 1.4, sizes=_1B | {"bits": 4}),
        Row("8b_4bit", "generation", "llama", 1.35, sizes=_8B | {"bits": 4}),
        Row("chain_cpu", "cpu", "chain", 3),
        Row("softmax_cpu", "cpu", "softmax", 3),
        Row("add_layernorm_cpu", "cpu", "add_layernorm", 3),
        Row("resnet18_b1", "cpu", "resnet18", 1.0),
        Row("resnet18_b16", "cpu", "resnet18", 1.0),
        Row("minilm", "cpu", "bert", 1.0),
    )
}


def select(names: Sequence[str]) -> list[Row]:
    """Rows by their own names, their kinds' or their groups'. `cards` names some of several groups."""
    chosen: list[Row] = []
    for name in names:
        matches = [row for row in ROWS.values() if name in (row.name, row.kind, row.group)]
        if name == "cards":
            matches = [ROWS[each] for each in _ON_OTHER_CARDS]
        if not matches:
            raise SpecError(f"unknown row '{name}'{suggestion(name, [*ROWS, *GROUPS, 'cards'])}")
        chosen += matches
    return list(dict.fromkeys(chosen))
