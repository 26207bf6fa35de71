"""A completion's text, however its tokens fall into bursts."""

import numpy as np
import pytest

from dynfuse.errors import SpecError
from dynfuse.models.completions import Transcript
from dynfuse.models.sequences import Sequence
from dynfuse.models.settings import Sampling
from dynfuse.spec.data.texts import ByteTokenizer

END = ord("$")


@pytest.mark.parametrize("burst", [1, 2, 3, 64])
@pytest.mark.parametrize(
    ("drawn", "settings", "text", "tokens", "finish"),
    [
        ("né 日本 🙂$more", {}, "né 日本 🙂", "né 日本 🙂$", "end"),
        ("$more", {}, "", "$", "end"),
        ("ab$", {"new_tokens": 3}, "ab", "ab$", "end"),
        ("ab$", {"new_tokens": 2}, "ab", "ab", "length"),
        ("one, two$", {"stop": [ord(",")]}, "one", "one,", "stop"),
        ("a\nb\n\nc$", {"stop": "\n\n"}, "a\nb", "a\nb\n\n", "stop"),
        ("日本語です$", {"stop": ["です", "本語"]}, "日", "日本語", "stop"),
        ("xabc$", {"stop": ["abc", "b"]}, "xa", "xab", "stop"),
        ("aaab$", {"stop": ["aab"]}, "a", "aaab", "stop"),
        ("an EN$D", {"stop": ["END"]}, "an EN", "an EN$", "end"),
        ("an END", {"stop": ["END"], "new_tokens": 6}, "an ", "an END", "stop"),
        ("an END", {"stop": ["END"], "new_tokens": 5}, "an EN", "an EN", "length"),
    ],
)
def test_where_it_ends(drawn, settings, text, tokens, finish, burst):
    sequence = Sequence(np.zeros(1, np.int64), Sampling(**settings), 100, frozenset([END]))
    transcript, left, streamed = Transcript(sequence, ByteTokenizer()), list(drawn.encode()), ""
    while not sequence.finish:
        sequence.extend(left[:burst], [-each for each in left[:burst]])
        left = left[burst:]
        streamed += transcript.read()
    completion = transcript.completion()
    assert (completion.text, bytes(completion.tokens).decode(), completion.finish) == (text, tokens, finish)
    assert completion.log_probabilities == [-each for each in completion.tokens]
    assert streamed == text[: transcript.given]


def test_a_nan_counts_only_before_the_stop_text():
    def completion(stop):
        sequence = Sequence(np.zeros(1, np.int64), Sampling(stop=stop), 100, frozenset())
        sequence.extend(list(b"abcd"), [0, 0, np.nan, 0])
        return Transcript(sequence, ByteTokenizer()).completion()

    assert completion("b").text == "a"
    with pytest.raises(SpecError, match="logits are not finite"):
        completion("c")


def test_text_is_held_back_only_while_it_may_be_part_of_a_character_or_a_stop():
    sequence = Sequence(np.zeros(1, np.int64), Sampling(stop="END"), 100, frozenset())
    transcript, pieces = Transcript(sequence, ByteTokenizer()), []
    for token in "aéENo".encode():
        sequence.extend([token], [0])
        pieces.append(transcript.read())
    assert pieces == ["a", "", "é", "", "", "ENo"]
