"""What a caller may choose for a model and for a completion, checked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real

from dynfuse.errors import SpecError, check_argument

_PRECISIONS = ("f16", "bf16", "f32")
_BITS = (4, 8, 16)


@dataclass(frozen=True)
class ModelSettings:
    """These decide what is compiled."""

    batch: int = 32
    context: int = 4096
    bits: int = 16
    precision: str | None = None

    def __post_init__(self) -> None:
        _check_whole("batch", self.batch, 1)
        _check_whole("context", self.context, 2)
        _check_whole("bits", self.bits)
        _require(self.bits in _BITS, "bits", "4, 8 or 16", self.bits)
        check_argument("precision", self.precision, str | None, "text")
        _require(self.precision in (None, *_PRECISIONS), "precision", "f16, bf16 or f32", self.precision)


@dataclass(frozen=True)
class Sampling:
    """These are data to the kernels."""

    new_tokens: int = 256
    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None
    seed: int = 0
    #: Texts and token ids, or one of either.
    stop: str | int | Iterable[str | int] | None = ()

    def __post_init__(self) -> None:
        _check_whole("new_tokens", self.new_tokens, 1)
        _check_number("temperature", self.temperature)
        _require(0 <= self.temperature < math.inf, "temperature", "finite and at least 0", self.temperature)
        _check_number("top_p", self.top_p)
        _require(0 < self.top_p <= 1, "top_p", "above 0 and at most 1", self.top_p)
        if self.top_k is not None:
            _check_whole("top_k", self.top_k, 1)
        _check_whole("seed", self.seed)
        for each in self._stops:
            check_argument("stop", each, str | Integral, "made of texts and token ids")
            _require(each != "" and not isinstance(each, bool), "stop", "made of texts and token ids", each)

    @cached_property
    def _stops(self) -> tuple[object, ...]:
        if isinstance(self.stop, str | bytes) or not isinstance(self.stop, Iterable):
            return () if self.stop is None else (self.stop,)
        return tuple(self.stop)

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(each for each in self._stops if isinstance(each, str))

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(int(each) for each in self._stops if isinstance(each, Integral))


def _check_whole(name: str, value: int, least: int | None = None) -> None:
    check_argument(name, value, Integral, "a whole number")
    _require(not isinstance(value, bool), name, "a whole number", value)
    _require(least is None or value >= least, name, f"at least {least}", value)


def _check_number(name: str, value: float) -> None:
    check_argument(name, value, Real, "a number")
    _require(not isinstance(value, bool), name, "a number", value)


def _require(holds: bool, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise SpecError(f"the argument '{name}' must be {wanted}, not {value!r}")
