"""From a sequence's tokens to its text, which a stop text may end."""

from bisect import bisect_left
from dataclasses import dataclass

from dynfuse.models.sequences import Finish, Sequence
from dynfuse.spec.data.texts import TextStream, Tokenizer


@dataclass(frozen=True)
class Completion:
    #: Without the token or the text that has ended it.
    text: str
    #: With the one that has ended it.
    tokens: list[int]
    #: Of each token, at temperature 1 and with no filter.
    log_probabilities: list[float]
    finish: Finish


class Transcript:
    """Follows one sequence. What it gives doesn't depend on how many tokens come at a time."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self._sequence, self._tokenizer, self._stops = sequence, tokenizer, sequence.sampling.stop_texts
        self._stream, self._decoded = TextStream(tokenizer), 0
        #: The length of all that `read` has given, and what it holds back since a stop text may begin so.
        self.given, self._held = 0, ""

    def read(self) -> str:
        """New text that is sure to be in the completion. A stop text ends the sequence."""
        tokens = self._sequence.text_tokens[self._decoded :]
        self._decoded += len(tokens)
        text = self._held + self._stream.add(tokens)
        if self._first_stop(text) < len(text):
            self._sequence.finish = "stop"
            return ""
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        end = next((at for at in starts if any(x.startswith(text[at:]) for x in self._stops)), len(text))
        self.given, self._held = self.given + end, text[end:]
        return text[:end]

    def completion(self) -> Completion:
        """Of a sequence that has finished. A failure after a stop text does not count."""
        sequence, tokens = self._sequence, self._sequence.text_tokens
        assert sequence.finish
        text, count, finish = self._tokenizer.decode(tokens), len(sequence.tokens), sequence.finish
        if self._has_stop(text):
            decode = self._tokenizer.decode
            count = bisect_left(
                range(len(tokens)), True, key=lambda end: self._has_stop(decode(tokens[:end]))
            )
            text, finish = decode(tokens[:count]), "stop"
            text = text[: self._first_stop(text)]
        elif sequence.has_failed:
            raise sequence.error(
                "the model's logits are not finite; if its precision is f16, try bf16 or f32"
            )
        return Completion(text, sequence.tokens[:count], sequence.log_probabilities[:count], finish)

    def _has_stop(self, text: str) -> bool:
        return any(stop in text for stop in self._stops)

    def _first_stop(self, text: str) -> int:
        return min((text.index(stop) for stop in self._stops if stop in text), default=len(text))
