"""Answers prompts with a compiled model. `LanguageModel` and the command line both use it."""

import time
from collections.abc import Callable, Generator, Mapping
from collections.abc import Sequence as Items
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from dynfuse.errors import Location, SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.models.checkpoint import Checkpoint
from dynfuse.models.completions import Completion, Transcript
from dynfuse.models.plans import Plans
from dynfuse.models.scheduler import Scheduler
from dynfuse.models.sequences import Sequence
from dynfuse.models.settings import Sampling

_KINDS = 'a text, a list of token ids, or a list of {"role", "content"} messages'


@dataclass
class Timing:
    """Of one call, from when this is made."""

    first_token_seconds: float | None = None
    seconds: float = 0
    _began: float = field(default_factory=time.perf_counter, repr=False)

    def note_tokens(self) -> None:
        self.seconds = time.perf_counter() - self._began
        self.first_token_seconds = self.first_token_seconds or self.seconds


def prompt_tokens(checkpoint: Checkpoint, prompt: Any, context: int) -> Array:
    """It needs no compiled model."""
    tokens = _tokens_of(checkpoint, prompt)
    if not len(tokens):
        raise SpecError("it has no tokens")
    if len(tokens) >= context:
        cause = f"its {len(tokens):,} tokens leave no room for an answer in a context of {context:,}"
        is_longest = context == checkpoint.context
        raise SpecError(cause + (", the model's longest" if is_longest else "; raise 'context'"))
    return tokens


def _tokens_of(checkpoint: Checkpoint, prompt: Any) -> Array:
    if isinstance(prompt, str):
        return np.array(checkpoint.encode(prompt), np.int64)
    if isinstance(prompt, np.ndarray) and prompt.ndim == 1 and prompt.dtype.kind in "iu":
        return prompt
    listed = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(listed, list | tuple | range):
        raise SpecError(f"it must be {_KINDS}, not of type {type(prompt).__name__}")
    items: list[Any] = list(listed)
    kinds = set(map(type, items))
    if bool not in kinds and all(issubclass(each, Integral) for each in kinds):
        return np.array(items)
    if not all(issubclass(each, Mapping) for each in kinds):
        names = " and ".join(sorted(each.__name__ for each in kinds))
        raise SpecError(f"it must be {_KINDS}, not a list of {names}")
    for number, message in enumerate(items, 1):
        for key in ("role", "content"):
            if not isinstance(message.get(key), str):
                raise SpecError(f"message {number} needs a text under '{key}'")
    return np.array(checkpoint.encode(items), np.int64)


class TextGenerator:
    """Make a `sequence` of each prompt, which checks it, and pass those on."""

    def __init__(self, checkpoint: Checkpoint, plans: Plans) -> None:
        self.checkpoint, self.plans, self.scheduler = checkpoint, plans, Scheduler(plans)
        self._end_tokens = frozenset(checkpoint.stop_tokens)

    def sequence(
        self, prompt: Any, sampling: Sampling, name: str = "the prompt", location: Location | None = None
    ) -> Sequence:
        """Its errors, now or later, have this name and location."""

        def error(cause: str) -> SpecError:
            return SpecError(f"{name}: {cause}", location)

        context = self.plans.context
        try:
            tokens = prompt_tokens(self.checkpoint, prompt, context)
        except SpecError as refusal:
            raise error(refusal.cause) from None
        for token in (tokens.min(), tokens.max(), *sampling.stop_tokens):
            if not 0 <= token < self.plans.vocabulary:
                role = "the stop token" if token in sampling.stop_tokens else "the token"
                raise error(f"{role} {token} is not among the model's, 0 to {self.plans.vocabulary - 1}")
        return Sequence(tokens.astype(np.int64), sampling, context, self._end_tokens, error)

    def completions(
        self,
        sequences: Items[Sequence],
        timing: Timing | None = None,
        on_tokens: Callable[[], None] = lambda: None,
    ) -> Generator[tuple[int, Completion]]:
        """Each with its place in the list, as soon as it has finished."""
        timing, places = timing or Timing(), {each: place for place, each in enumerate(sequences)}
        transcripts = {each: Transcript(each, self.checkpoint.text) for each in sequences}
        with closing(self.scheduler.run(sequences)) as changes:
            for sequence in filter(transcripts.__contains__, changes):
                if sequence.sampling.stop_texts and not sequence.finish:
                    transcripts[sequence].read()
                timing.note_tokens()
                if sequence.finish:
                    yield places[sequence], transcripts.pop(sequence).completion()
                on_tokens()

    def pieces(self, sequence: Sequence, timing: Timing | None = None) -> Generator[str, None, Completion]:
        """The completion's text as it comes. It returns the completion."""
        timing, transcript = timing or Timing(), Transcript(sequence, self.checkpoint.text)
        with closing(self.scheduler.run([sequence])) as changes:
            for _ in changes:
                timing.note_tokens()
                if piece := transcript.read():
                    yield piece
        completion = transcript.completion()
        if rest := completion.text[transcript.given :]:
            yield rest
        return completion
