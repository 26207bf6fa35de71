"""The device memory of a plan's inputs, outputs and states, which outlasts any one plan."""

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.arrays import DeviceArray
from dynfuse.runtime.launcher import Buffer, Launcher, Loan

_MOST_HEADROOM = 64 << 20


def with_headroom(nbytes: int) -> int:
    """For a buffer that has been outgrown, so that sizes that creep up seldom need new memory."""
    return nbytes + min(nbytes // 2, _MOST_HEADROOM) // 256 * 256


class Variable:
    """One tensor in one shape. Its own memory is allocated when it is first needed."""

    def __init__(self, launcher: Launcher, tensor: Tensor, buffer: Buffer = None) -> None:
        self.tensor, self.nbytes = tensor, tensor.nbytes
        #: The caller's array, while kernels use that in place of the variable's own memory.
        self.loan: Loan | None = None
        self._launcher = launcher
        self._sides: list[Buffer] = [buffer, None]
        #: Of the memory that it allocates.
        self._capacity, self._is_adopted = self.nbytes, buffer is not None

    def buffer(self, side: int = 0) -> Buffer:
        """Side 0 holds the value, and side 1 is for a state's next one. An empty tensor has no buffer."""
        if self.loan:
            return self.loan.buffer
        if self._sides[side] is None and self.nbytes:
            self._sides[side] = self._launcher.allocate(self._capacity)
        return self._sides[side]

    def adopt(self, buffer: Buffer) -> None:
        """In place of its own memory."""
        self._sides[0], self._is_adopted = buffer, True

    def succeed(self, other: "Variable") -> None:
        """Take over the memory of the same tensor at another size, whose value is no longer needed."""
        other.loan = None
        if any(side is not None for side in self._sides) or other._is_adopted:
            return
        if other._capacity >= self.nbytes:
            self._sides, self._capacity = other._sides, other._capacity
        else:
            self._capacity = with_headroom(self.nbytes)
        other._sides = [None, None]

    def swap(self) -> None:
        self._sides.reverse()

    def write(self, value: Array | DeviceArray | Loan | None) -> None:
        """A copy of the value, or zeros for None."""
        if not self.nbytes:
            return
        if value is None:
            self._launcher.fill(self.buffer(), 0, self.nbytes)
        elif isinstance(value, Loan):
            value.before_run()
            self._launcher.copy(self.buffer(), value.buffer, self.nbytes)
            self._launcher.wait()  # The caller may drop the array.
        else:
            self._launcher.write(self.buffer(), value if isinstance(value, np.ndarray) else value.get())

    def read(self) -> Array:
        return self._launcher.download(self.buffer(), self.tensor)

    def read_into(self, destination: Array | DeviceArray | Loan) -> None:
        if isinstance(destination, Loan):
            destination.before_run()
            self._launcher.copy(destination.buffer, self.buffer(), self.nbytes)
            destination.after_run()
            self._launcher.wait()
        elif not isinstance(destination, np.ndarray):
            destination.set(self.read())
        elif destination.size and destination.flags.c_contiguous:
            self._launcher.read(self.buffer(), destination)
        else:
            destination[...] = self.read()

    def as_array(self) -> DeviceArray:
        """Its memory itself, which later steps overwrite."""
        return self.loan.array if self.loan else self._launcher.as_array(self.buffer(), self.tensor)

    def copied(self) -> DeviceArray:
        copy = Variable(self._launcher, self.tensor)
        if self.nbytes:
            self._launcher.copy(copy.buffer(), self.buffer(), self.nbytes)
        return copy.as_array()

    def given_away(self) -> DeviceArray:
        """Its memory, for the caller to keep. The variable has no value afterwards."""
        array, self._sides[0] = self.as_array(), None
        return array
