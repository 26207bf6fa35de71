"""Completions as lines of JSON, and as arrays for outputs and checkpoints."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, get_args

import numpy as np
from pydantic_core import to_json

from dynfuse.experiments.prompts import Prompt
from dynfuse.ir.dtypes import Array
from dynfuse.models.completions import Completion
from dynfuse.models.sequences import Finish

FINISHES: tuple[Finish, ...] = get_args(Finish)
#: JSON allows these as they are, but a terminal obeys some, and readers of lines split at others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def as_lines(prompts: Sequence[Prompt], completions: Mapping[int, Completion]) -> str:
    """In the order of the prompts, by whose places the completions are given."""
    entries = (prompts[place].fields | vars(completions[place]) for place in sorted(completions))
    text = "".join(f"{to_json(entry, inf_nan_mode='strings').decode()}\n" for entry in entries)
    return _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def as_outputs(completions: Sequence[Completion]) -> dict[str, Array]:
    """One completion after another."""
    return {
        "lengths": np.array([len(each.tokens) for each in completions], np.int64),
        "tokens": _joined((each.tokens for each in completions), np.int64),
        "log_probabilities": _joined((each.log_probabilities for each in completions), np.float32),
    }


def as_saved(completions: Mapping[int, Completion]) -> dict[str, Array]:
    texts = [each.text.encode() for each in completions.values()]
    return {
        **as_outputs(list(completions.values())),
        "places": np.array(list(completions), np.int64),
        "finishes": np.array([FINISHES.index(each.finish) for each in completions.values()], np.uint8),
        "text_lengths": np.array(list(map(len, texts)), np.int64),
        "texts": np.frombuffer(b"".join(texts), np.uint8),
    }


def from_saved(arrays: Mapping[str, Array]) -> dict[int, Completion]:
    completions = map(
        Completion,
        map(bytes.decode, _split(arrays["texts"].tobytes(), arrays["text_lengths"])),
        _split(arrays["tokens"].tolist(), arrays["lengths"]),
        _split(arrays["log_probabilities"].tolist(), arrays["lengths"]),
        (FINISHES[number] for number in arrays["finishes"]),
    )
    return dict(zip(arrays["places"].tolist(), completions, strict=True))


def _joined(lists: Iterable[Sequence[float]], dtype: type) -> Array:
    return np.fromiter(chain.from_iterable(lists), dtype)


def _split(whole: Any, lengths: Array) -> list[Any]:
    return [whole[start:end] for start, end in pairwise(accumulate(lengths.tolist(), initial=0))]
