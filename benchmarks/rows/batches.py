"""The rows of batched generation. Each is a `LanguageModel` with random weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from benchmarks.rows.table import ROWS


class Work(Enum):
    #: One step of `batch` sequences, which have `keys` keys on average.
    DECODING = auto()
    #: One prompt of `prompt` tokens.
    PREFILL = auto()
    #: A whole call of `prompts` prompts, whose lengths and completions go from a tenth of `longest` to that.
    MIXED = auto()


_WORK = {"keys": 512, "prompt": 2048, "prompts": 512, "longest": 1000}


@dataclass(frozen=True)
class BatchRow:
    name: str
    #: The generation row whose model it has.
    model: str
    batch: int
    work: Work = Work.DECODING
    bits: int = 16
    is_in_mean: bool = True
    #: Whether its checkpoint is in fp8, with a scale for each channel and a computed one for each token.
    is_fp8: bool = False

    def sizes(self, params: Mapping[str, int]) -> dict[str, int]:
        """Of its model and of its work. Params that it lacks are ignored."""
        own = {**ROWS[self.model].sizes, **_WORK, "batch": self.batch, "bits": self.bits}
        return {name: params.get(name, size) for name, size in own.items()}


BATCH_ROWS = {
    row.name: row
    for row in (
        BatchRow("1b_b8", "1b", 8),
        BatchRow("1b_b32", "1b", 32),
        BatchRow("1b_b128", "1b", 128),
        BatchRow("8b_b32", "8b_4bit", 32),
        BatchRow("1b_4bit_b8", "1b", 8, bits=4),
        BatchRow("1b_4bit_b32", "1b", 32, bits=4),
        BatchRow("1b_prefill", "1b", 1, Work.PREFILL),
        BatchRow("1b_b1", "1b", 1, is_in_mean=False),
        BatchRow("1b_mixed", "1b", 32, Work.MIXED, is_in_mean=False),
        BatchRow("8b_fp8_prefill", "8b_4bit", 1, Work.PREFILL, is_in_mean=False, is_fp8=True),
    )
}
