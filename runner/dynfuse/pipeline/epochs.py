"""Which examples each step sees. The reference and the devices follow the same order."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.spec import Spec
from dynfuse.spec.data import random
from dynfuse.spec.data.sources import Held
from dynfuse.spec.resolve.batches import Batch, Split

#: A window holds about this much, unless one batch is larger.
_WINDOW_BYTES = 16 << 20
#: A GPU idles between windows, and may be through a small one in 5 ms.
_GPU_WINDOW_BYTES = 64 << 20


@dataclass(frozen=True)
class Window:
    """Steps in a row, within one epoch, whose batches have one shape. They are read together."""

    steps: range
    batch: Batch
    #: Where in the epoch's order its examples start.
    offset: int


class Epochs:
    """Passes over one split, without end. Steps count from the start of the first."""

    def __init__(
        self, spec: Spec, split: Split, arrays: Mapping[str, Array], feeds_gpu: bool = False
    ) -> None:
        """`arrays` are the data sets that the caller has bound."""
        assert spec.batches
        self.split = split
        self.is_shuffled = spec.batches.fields.shuffle and not split.validates
        has_own_data = split.validates and spec.batches.held_out
        sources = {
            name: Held(arrays[name]) if name in arrays and not has_own_data else entry.require_source()
            for name, entry in split.inputs.items()
        }
        self.examples = {name: each.examples(split.inputs[name].tensor) for name, each in sources.items()}
        self.nbytes = len(split.positions) * sum(
            entry.tensor.nbytes // entry.tensor.shape[0] for entry in split.inputs.values()
        )
        self.has_one_shape = not any(source.varying_axes for source in sources.values())
        #: Whether the examples are only copied, and not decoded.
        self.are_arrays = self.has_one_shape and all(each.is_array for each in self.examples.values())
        self.window_bytes = _GPU_WINDOW_BYTES if feeds_gpu and self.are_arrays else _WINDOW_BYTES
        fitting = self.window_bytes * split.steps // max(self.nbytes, 1)
        self._window_steps = max(fitting, 1) if self.has_one_shape else 1
        seed, is_shuffled = spec.seed, self.is_shuffled
        #: The positions of an epoch's examples, in the order of its steps.
        self.order = lru_cache(2)(lambda epoch: _order(split.positions, seed, epoch if is_shuffled else None))

    def window(self, step: int) -> Window:
        """The one that holds this step."""
        split, (epoch, index) = self.split, divmod(step, self.split.steps)
        full, rest = divmod(len(split.positions), split.size)
        start = index - index % self._window_steps if index < full else index
        stop = min(start + self._window_steps, full) if index < full else index + 1
        first = 0 if self.has_one_shape else int(self.order(epoch)[start])
        shapes = tuple(each.shape_of(first) for each in self.examples.values())
        batch = Batch(split.size if index < full else rest, shapes, split.validates)
        return Window(range(step - index + start, step - index + stop), batch, start * split.size)

    def positions(self, steps: range) -> Array:
        """Of the examples of some steps of one epoch."""
        epoch, index = divmod(steps.start, self.split.steps)
        return self.order(epoch)[index * self.split.size : (index + len(steps)) * self.split.size]

    def take(self, positions: Array) -> dict[str, Array]:
        return {name: examples.take(positions) for name, examples in self.examples.items()}


def _order(positions: range, seed: int, epoch: int | None) -> Array:
    """A shuffled order is part of the spec format, as random data is."""
    if epoch is None:
        return np.arange(positions.start, positions.stop)
    keys = random.uniform(Tensor(f"epoch#{epoch}", (len(positions),), DType.U64), seed, 0, 2**64)
    return np.argsort(keys, kind="stable") + positions.start
