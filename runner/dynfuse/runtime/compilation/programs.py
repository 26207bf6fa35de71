"""One device's built programs, cached in memory and on disk."""

import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar

from cachetools import LRUCache

from dynfuse.errors import DeviceError
from dynfuse.runtime.compilation.cache import DiskCache
from dynfuse.runtime.compilation.workers import Reply, Workers, take, usable_cores
from dynfuse.runtime.devices.discovery import INTEL_OPTIONS, DeviceInfo
from dynfuse.runtime.failures import reporting

#: Told what is being done, how many steps are finished, and how many there are.
Progress = Callable[[str, int, int], None]

_Program = TypeVar("_Program", covariant=True)

#: Those that stay in memory from before the latest build. Each may take megabytes.
_SPARE_PROGRAMS = 64
_MOST_WORKERS = 16
#: Starting one costs no more than so many builds. So with no idle core, workers at most double the time.
_BUILDS_PER_WORKER = 8
#: A worker's context takes about half a gigabyte of a GPU, and workers should leave most of it free.
_DEVICE_BYTES_PER_WORKER = 2 << 30
#: Builds redirect standard error, which belongs to the whole process.
_BUILD_LOCK = threading.RLock()


class Compiler(Protocol[_Program]):
    """Makes a launcher's programs, or raises a DeviceError with the log. Build workers get a pickled copy."""

    @property
    def settings(self) -> tuple[str, ...]:
        """What a binary depends on, beside its source and its device."""

    @property
    def gives_binaries(self) -> bool: ...

    def build(self, source: str) -> tuple[_Program, bytes | None]:
        """The program, and the binary from which `load` makes it again."""

    def load(self, binary: bytes) -> _Program: ...


class Programs(Generic[_Program]):
    def __init__(self, info: DeviceInfo, compiler: Compiler[_Program]) -> None:
        self._info = info
        self._compiler = compiler
        self._loaded = LRUCache[str, _Program](_SPARE_PROGRAMS)
        settings = *compiler.settings, os.environ.get(INTEL_OPTIONS, "")
        self._disk = DiskCache("programs", info.identity, *settings)
        self._lock = threading.RLock()
        self._standby: Workers | None = None
        self._has_stood_by = False

    @contextmanager
    def expecting_builds(self) -> Iterator[None]:
        """A worker starts now, for the next build. Only once, since later plans tend to share programs."""
        with self._lock:
            count = 0 if self._has_stood_by else self._worker_count(_BUILDS_PER_WORKER)
            self._has_stood_by = True
        with Workers(count, self._compiler) as workers:
            try:
                if count:
                    self._standby = workers
                yield
            finally:
                with self._lock:  # It waits for another thread's build, which may have taken the worker.
                    if self._standby is workers:
                        self._standby = None

    def get(self, source: str) -> _Program:
        with self._lock:
            if failures := self.build_all([source]):
                raise failures[source]
            return self._loaded[source]

    def build_all(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, DeviceError]:
        """Build what no cache holds, in parallel if there is much of it. Returns the failures by source."""
        wanted = dict.fromkeys(sources)
        with self._lock, reporting("build a program"):
            # `get` also marks those that are there as the most recently used.
            missing = [source for source in wanted if self._loaded.get(source) is None]
            if missing:
                self._resize(len(wanted) + _SPARE_PROGRAMS)
            missing = [source for source in missing if not self._load(source, self._disk.read(source))]
            workers, self._standby = self._standby, None
            if missing:
                return self._in_parallel(missing, workers or Workers(0, self._compiler), progress)
            if workers:
                workers.close()  # The plan may need the memory of its context.
            return {}

    def _resize(self, size: int) -> None:
        """So that a build evicts none of its own programs, however large it is."""
        oldest_first = [self._loaded.popitem() for _ in range(len(self._loaded))]
        self._loaded = LRUCache(size)
        self._loaded.update(oldest_first)

    def _in_parallel(
        self, sources: list[str], pool: Workers, progress: Progress | None
    ) -> dict[str, DeviceError]:
        failures: dict[str, DeviceError] = {}
        # The longest go first, so that all builders finish at about the same time.
        pending = deque(sorted(sources, key=len, reverse=True))
        with _BUILD_LOCK, pool:
            pool.assign(self._worker_count(len(sources)), pending)
            for done in range(len(sources)):
                if progress:
                    progress("Building kernels", done, len(sources))
                own = take(pending) if pool.replies.empty() else None
                source, reply = pool.replies.get() if own is None else (own, None)
                try:
                    self._finish(source, reply)
                except DeviceError as log:
                    failures[source] = DeviceError(f"the build failed on {self._info.name}:\n{log}")
        if progress:
            progress("Building kernels", len(sources), len(sources))
        return failures

    def _worker_count(self, missing: int) -> int:
        if not self._compiler.gives_binaries:
            return 0
        by_memory = self._info.memory // _DEVICE_BYTES_PER_WORKER
        return min(missing // _BUILDS_PER_WORKER, usable_cores() - 1, by_memory, _MOST_WORKERS)

    def _load(self, source: str, binary: bytes | None) -> bool:
        if binary:
            # The driver may refuse a binary for reasons that its version does not show.
            with suppress(DeviceError):
                self._loaded[source] = self._compiler.load(binary)
        return source in self._loaded

    def _finish(self, source: str, reply: Reply) -> None:
        """Use a worker's reply, or build here if there is none."""
        if isinstance(reply, DeviceError):
            raise reply
        if not self._load(source, reply):
            with _without_compiler_noise():
                self._loaded[source], reply = self._compiler.build(source)
        if reply:
            self._disk.write(source, reply)


@contextmanager
def _without_compiler_noise() -> Iterator[None]:
    """Drop the "1 warning generated." that compilers print. What other threads print is passed on."""
    with tempfile.TemporaryFile() as captured:
        standard_error = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
            captured.seek(0)
            if rest := re.sub(rb"\d+ (warning|error)[\w ]* generated\.\s*", b"", captured.read()):
                os.write(2, rest)
