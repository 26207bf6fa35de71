"""Random numbers

These operators draw f32 values, which depend only on the spec's `seed`, the operator's name and `counter`.
`counter` is a single integer. To get new values in each step, count the steps in a state and pass that as
`counter`. To keep the same values when you edit the spec, give the operator a `name`.

`random_uniform` and `random_normal` also take a `counter` with one element for each index of the first axis.
Each such slice is then drawn as if it were alone, so its values don't depend on its place in a batch.

Each element takes one call of the generator Philox4x32-10. The generator's counter is the element's row-major
position followed by `counter`, each as 64 bits. Its key is the first 8 bytes of the SHA-256 of `SEED/NAME`.
All of these are little-endian.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import Field

from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Expr, Tensor, apply, cast, constant, index_value, select
from dynfuse.ir.index import Indices, flatten
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import agree
from dynfuse.ops.attributes import Counts, Finite
from dynfuse.ops.base import FLOATS, INTEGERS, DTypeClass, Result, SingleMap
from dynfuse.ops.formulas import Formulas, Gradients, Value
from dynfuse.ops.rules import require
from dynfuse.ops.updates import require_one_or_each

#: 32 bits, for every element in NumPy, or for one in a kernel.
Word = TypeVar("Word", Array, Expr)

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
#: With half a step added, a fraction of this many bits is exact in f32, and never 0 or 1.
_FRACTION_BITS = 23


def _philox(
    words: Sequence[Word],
    key: int,
    multiply: Callable[[Word, int], tuple[Word, Word]],
    xor: Callable[[Word, Any], Word],
) -> Sequence[Word]:
    """Philox4x32-10, of Salmon et al. (2011). `multiply` gives the low and high words of a product."""
    for count in range(_ROUNDS):
        keys = [((key >> 32 * half) + count * step) % 2**32 for half, step in enumerate(_KEY_STEPS)]
        (low_a, high_a), (low_b, high_b) = map(multiply, words[::2], _MULTIPLIERS)
        words = (xor(xor(high_b, words[1]), keys[0]), low_b, xor(xor(high_a, words[3]), keys[1]), low_a)
    return words


def philox_of_arrays(words: Sequence[Array], key: int) -> Sequence[Array]:
    return _philox(words, key, _multiply_arrays, np.bitwise_xor)


def _multiply_arrays(word: Array, factor: int) -> tuple[Array, Array]:
    return _halves_of_array(word.astype(np.uint64) * np.uint64(factor))


def _halves_of_array(wide: Array) -> tuple[Array, Array]:
    return wide.astype(np.uint32), (wide >> 32).astype(np.uint32)


def _multiply(word: Expr, factor: int) -> tuple[Expr, Expr]:
    return _halves(cast(word, DType.U64, wrap=True) * factor)


def _halves(wide: Expr) -> tuple[Expr, Expr]:
    high = apply(Primitive.SHIFT_RIGHT, wide, 32)
    return cast(wide, DType.U32, wrap=True), cast(high, DType.U32, wrap=True)


class Seeded(SingleMap):
    #: No attribute, since it comes from the spec's seed and the operation's name.
    _key: int | None = None

    def seeded(self, seed: int, operation: str) -> Self:
        digest = hashlib.sha256(f"{seed}/{operation}".encode(errors="surrogatepass")).digest()
        copy = self.model_copy()
        copy._key = int.from_bytes(digest[:8], "little")
        return copy

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Operators are compared by their text, and those with other keys do other work."""
        yield from super().__repr_args__()
        yield "key", self._key

    def _uniform_arrays(self, shape: Shape, counter: Array) -> Iterator[Array]:
        """Four independent draws of the whole shape."""
        assert self._key is not None
        positions = np.arange(math.prod(shape if counter.size == 1 else shape[1:]), dtype=np.uint64)
        words = (*_halves_of_array(positions), *_halves_of_array(counter.reshape(-1, 1).astype(np.uint64)))
        for word in philox_of_arrays(words, self._key):
            yield (((word >> 32 - _FRACTION_BITS) + 0.5) * 2.0**-_FRACTION_BITS).reshape(shape)

    def _uniform_elements(self, at: Indices, shape: Shape, counter: Tensor) -> Iterator[Expr]:
        """Four independent draws of one element."""
        assert self._key is not None
        first = int(any(size != 1 for size in counter.shape))
        position = index_value(flatten(at[first:], shape[first:]), DType.U64)
        count = cast(counter.at([0 if size == 1 else at[0] for size in counter.shape]), DType.U64, wrap=True)
        words = (*_halves(position), *_halves(count))
        for word in _philox(words, self._key, _multiply, partial(apply, Primitive.XOR)):
            fraction = cast(apply(Primitive.SHIFT_RIGHT, word, 32 - _FRACTION_BITS), DType.F32)
            yield (fraction + 0.5) * 2.0**-_FRACTION_BITS


def _require_single(counter: Tensor) -> None:
    is_single = all(agree(size, 1) for size in counter.shape)
    require(is_single, f"counter must be one integer, but is shaped {list(counter.shape)}")


class RandomNumbers(Seeded):
    operands = ("counter",)
    accepts = INTEGERS

    shape: Counts

    def infer(self, counter: Tensor) -> Result:
        each = ", or have one element for each index of the first axis"
        require_one_or_each(counter, "counter", self.shape[0] if self.shape else 1, each)
        return Result(self.shape, DType.F32)


class RandomUniform(RandomNumbers):
    """Uniform values strictly between 0 and 1, with the same bits on every device and in the reference.

    Each is `(n + 0.5) / 2**23`, where `n` is the upper 23 bits of the generator's first word.
    """

    name = "random_uniform"

    def reference(self, counter: Array) -> Array:
        return next(self._uniform_arrays(self.shape, counter))

    def element_at(self, at: Indices, counter: Tensor) -> Expr:
        return next(self._uniform_elements(at, self.shape, counter))


class RandomNormal(RandomNumbers):
    """Standard normal values, within 5.77 of 0. Devices may differ in the last bits.

    Each is `sqrt(-2 * log(u)) * cos(2 * pi * (v - 0.5))`, where `u` and `v` are the uniform values that the
    generator's first two words give.
    """

    name = "random_normal"

    def reference(self, counter: Array) -> Array:
        u, v, *_ = self._uniform_arrays(self.shape, counter)
        return np.asarray(np.sqrt(-2 * np.log(u)) * np.cos(math.tau * (v - 0.5)))

    def element_at(self, at: Indices, counter: Tensor) -> Expr:
        u, v, *_ = self._uniform_elements(at, self.shape, counter)
        radius = apply(Primitive.SQRT, -2 * apply(Primitive.LOG, u))
        return radius * apply(Primitive.COS, math.tau * (v - 0.5))


class Dropout(Seeded):
    """Multiplies each element by 0 with the probability `rate`, and the others by `1 / (1 - rate)`.

    An element is dropped where `random_uniform`, with the same name and `counter`, is below `rate`. With
    `rate=0` the result is `x`, and nothing is drawn. The gradient draws the same values again, so no mask is
    stored.
    """

    name = "dropout"
    operands = ("x", "counter")
    accepts = FLOATS
    independent: ClassVar[Mapping[str, DTypeClass]] = {"counter": INTEGERS}

    rate: Annotated[Finite, Field(ge=0, le=1)] = 0.5

    @property
    def _scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0

    def infer(self, x: Tensor, counter: Tensor) -> Result:
        _require_single(counter)
        return Result(x.shape, x.dtype)

    def reference(self, x: Array, counter: Array) -> Array:
        is_dropped = next(self._uniform_arrays(x.shape, counter)) < np.float32(self.rate)
        return np.asarray(x * np.where(is_dropped, 0, self._scale))

    def element_at(self, at: Indices, x: Tensor, counter: Tensor) -> Expr:
        if self.rate == 0:
            return x.at(at)
        is_dropped = next(self._uniform_elements(at, x.shape, counter)) < self.rate
        return x.at(at) * select(is_dropped, 0, constant(self._scale, x.dtype))

    def gradient(self, op: Formulas, g: Value, y: Value, x: Value, counter: Value) -> Gradients:
        return op.apply(self, g, counter), None
