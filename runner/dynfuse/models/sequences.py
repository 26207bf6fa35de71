"""A prompt on its way to a completion, and the rows that it gives the device."""

import hashlib
import math
from collections.abc import Callable
from collections.abc import Sequence as Rows
from functools import cached_property
from typing import Literal

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.models.pages import SPARE, prefixes_of
from dynfuse.models.settings import Sampling

Finish = Literal["end", "stop", "length"]
#: Between these, the kernels' f32 can scale any logit.
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-30, 1e30


class Sequence:
    def __init__(
        self,
        prompt: Array,
        sampling: Sampling,
        context: int,
        end_tokens: frozenset[int],
        error: Callable[[str], SpecError] = SpecError,
    ) -> None:
        """`error` makes one that names the prompt."""
        self.prompt, self.sampling, self.error = prompt, sampling, error
        self.most_tokens = min(int(sampling.new_tokens), context - len(prompt))
        self.tokens: list[int] = []
        self.log_probabilities: list[float] = []
        self.finish: Finish | None = None
        #: Whether logits that are not finite have ended it.
        self.has_failed = False
        #: Its page table, once it is admitted.
        self.pages = np.empty(0, np.int32)
        #: Whoever waits for it finds it here when it has new tokens.
        self.news: dict[Sequence, None] = {}
        self._end_tokens = end_tokens
        self._last_tokens = end_tokens | sampling.stop_tokens

    @cached_property
    def prefixes(self) -> list[bytes]:
        return prefixes_of(self.prompt)

    @cached_property
    def seed(self) -> int:
        """Of its own draws, so that they depend on no other sequence."""
        digest = hashlib.sha256(f"{self.sampling.seed:x}/".encode() + self.prompt.tobytes()).digest()
        return int.from_bytes(digest[:8], "little", signed=True)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def last_position(self) -> int:
        """That the model reads. It never reads the last token."""
        return len(self.prompt) + self.most_tokens - 2

    @property
    def text_tokens(self) -> list[int]:
        """Without the token that has ended it."""
        tokens = self.tokens.copy()
        return tokens[:-1] if self._last_tokens.intersection(tokens[-1:]) else tokens

    def extend(self, tokens: list[int], log_probabilities: list[float]) -> None:
        """A burst may have run past the end."""
        count = self.most_tokens - len(self.tokens)
        finish: Finish | None = "length" if count <= len(tokens) else None
        if ends := self._last_tokens.intersection(tokens[:count]):
            count = min(map(tokens.index, ends)) + 1
            finish = "end" if tokens[count - 1] in self._end_tokens else "stop"
        if any(map(math.isnan, log_probabilities[:count])):
            count = list(map(math.isnan, log_probabilities)).index(True)
            finish, self.has_failed = "stop", True
        # In this order, since another thread may be looking.
        self.log_probabilities += log_probabilities[:count]
        self.tokens += tokens[:count]
        self.news[self] = None
        if finish:
            self.finish = finish


def row_inputs(sequences: Rows[Sequence], rows: int, table: int, vocabulary: int) -> dict[str, Array]:
    """What both kinds of step need to know of each row's sequence. Any further rows are idle."""
    places = {each: place for place, each in enumerate(dict.fromkeys(sequences))}
    own = np.array([places[each] for each in sequences] + [len(places)] * (rows - len(sequences)))
    inputs = _inputs(list(places), len(places) + 1, table, vocabulary)
    return {name: values.take(own, axis=0) for name, values in inputs.items()}


def _inputs(sequences: Rows[Sequence], rows: int, table: int, vocabulary: int) -> dict[str, Array]:
    pages = np.full((rows, table), SPARE, np.int32)
    for row, each in zip(pages, sequences, strict=False):
        row[: len(each.pages)] = each.pages
    settings = [each.sampling for each in sequences]
    inputs = {
        "pages": pages,
        "seeds": column([each.seed for each in sequences], rows),
        "positions": column([each.length for each in sequences], rows),
        "limits": column([each.last_position for each in sequences], rows),
        "sharpness": column([_sharpness(float(each.temperature)) for each in settings], rows, np.float32),
        "floor_logits": np.full(rows, -np.inf, np.float32),
        "floor_tokens": np.full(rows, -1, np.int32),
    }
    if any(each.temperature and (each.top_k or each.top_p < 1) for each in settings):
        inputs["top_k"] = column([min(each.top_k or vocabulary, vocabulary) for each in settings], rows)
        inputs["tail"] = column([1 - each.top_p for each in settings], rows, np.float32)
    return inputs


def column(values: Rows[float], rows: int, dtype: type = np.int64) -> Array:
    """With zeros for idle rows."""
    array: Array = np.zeros(rows, dtype)
    array[: len(values)] = values
    return array


def _sharpness(temperature: float) -> float:
    return 1 / min(temperature, _MOST_TEMPERATURE) if temperature >= _LEAST_TEMPERATURE else math.inf
