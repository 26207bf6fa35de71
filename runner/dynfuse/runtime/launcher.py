"""What runs kernels on a device: it allocates, copies, loads programs and replays a list of launches."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, ClassVar, TypeAlias

import numpy as np

from dynfuse.errors import DeviceError, SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import Launch
from dynfuse.runtime.arrays import DeviceArray
from dynfuse.runtime.compilation.programs import Progress
from dynfuse.runtime.dlpack import Place
from dynfuse.target import Target

#: Each launcher has its own types for these, and takes back only what it gave.
Buffer: TypeAlias = Any
LoadedProgram: TypeAlias = Any


class LauncherName(StrEnum):
    OPENCL = auto()
    CUDA = auto()


def read_launcher(name: str | None) -> LauncherName | None:
    """The launcher that a caller forces, by name or else with DYNFUSE_LAUNCHER."""
    text = (os.environ.get("DYNFUSE_LAUNCHER", "") if name is None else name).strip().lower()
    if text and text not in list(LauncherName):
        raise SpecError(f"unknown launcher '{text}'; the launchers are opencl and cuda")
    return LauncherName(text) if text else None


@dataclass(frozen=True)
class Loan:
    """A caller's device array as a kernel argument, and what each run must do before and after for it."""

    #: Kept alive, since a memory pool takes an array's memory back as soon as the array is dropped.
    array: DeviceArray
    buffer: Buffer
    before_run: Callable[[], object] = lambda: None
    after_run: Callable[[], object] = lambda: None


class LaunchList(ABC):
    """Named kernels in order, whose arguments are set once. Whoever passes buffers keeps them alive."""

    @abstractmethod
    def add(
        self,
        name: str,
        program: LoadedProgram,
        launches: Sequence[Launch],
        arguments: Sequence[Buffer],
        written: Collection[int],
        ends_first: bool = False,
        sizes: Sequence[bytes] = (),
    ) -> None:
        """Kernels may overlap, unless one has `written` an argument that the other takes.

        Even then the later one may start, and read its weights, unless the earlier one `ends_first`.
        `sizes` are the scalars that follow its buffers.
        """

    @abstractmethod
    def resize(self, name: str, launches: Sequence[Launch], first: int, sizes: Sequence[bytes]) -> None:
        """For later launches: their work-groups, and the scalars from the argument `first` on."""

    @abstractmethod
    def set_argument(self, name: str, position: int, buffer: Buffer) -> None:
        """For later launches."""

    @abstractmethod
    def enqueue(self, name: str | None = None) -> None:
        """Enqueue one kernel's launches, or all."""

    @abstractmethod
    def profile(self, passes: int) -> dict[str, list[float]]:
        """Run everything, and return each kernel's microseconds in each pass."""


class Launcher(ABC):
    """All that it does happens in the order of the calls. Any thread may use it."""

    name: ClassVar[LauncherName]
    #: In bytes, for the start of a `part`.
    alignment: int
    #: In bytes, for one buffer.
    largest_allocation: int
    #: The device whose memory kernels can use by its addresses, if there is one.
    place: Place | None

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def at(self, address: int, nbytes: int) -> Buffer:
        """Memory in the launcher's `place`, as a kernel argument. The caller keeps it alive."""

    @abstractmethod
    def part(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        """Some of a buffer's bytes, as a kernel argument. The caller keeps the whole alive."""

    @abstractmethod
    def fill(self, buffer: Buffer, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy(
        self, destination: Buffer, source: Buffer, nbytes: int, offset: int = 0, source_offset: int = 0
    ) -> None:
        """To `offset` bytes into `destination`."""

    @abstractmethod
    def write(self, buffer: Buffer, array: Array) -> None:
        """The array may change as soon as this returns."""

    @abstractmethod
    def write_beside(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        """Out of order, while the enqueued work goes on, which must not use the buffer. It waits."""

    @abstractmethod
    def read(self, buffer: Buffer, array: Array, offset: int = 0) -> Array:
        """Fill a C-contiguous array from `offset` bytes into a buffer, and return it."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def expecting_builds(self) -> AbstractContextManager[None]:
        """For slow work that ends in `build_all`. An idle core gets ready to share that."""

    @abstractmethod
    def build_all(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, DeviceError]:
        """Build programs ahead of their use, in parallel. Returns the failures by source."""

    @abstractmethod
    def load(self, source: str) -> LoadedProgram: ...

    @abstractmethod
    def launch_list(self) -> LaunchList: ...

    @abstractmethod
    def as_array(self, buffer: Buffer | None, tensor: Tensor) -> DeviceArray:
        """A buffer as an array for the caller. An empty tensor has none."""

    @abstractmethod
    def can_borrow(self, array: object) -> bool:
        """Whether kernels can use an array where it is. Any other passes through the host."""

    @abstractmethod
    def borrow(self, array: Any, tensor: Tensor, is_written: bool, target: Target) -> Loan:
        """For an array that is not empty. Raises a SpecError if it is unfit after all."""

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def download(self, buffer: Buffer, tensor: Tensor, offset: int = 0) -> Array:
        """A new array. An empty tensor needs no buffer."""
        array = np.empty(tensor.shape, tensor.dtype.numpy)
        return self.read(buffer, array, offset) if array.size else array

    def to_device(self, array: Array) -> DeviceArray:
        """A copy that any number of bindings can use in place."""
        tensor = Tensor("", array.shape, DType(array.dtype.name))
        return self.as_array(self.upload(array) if array.size else None, tensor)
