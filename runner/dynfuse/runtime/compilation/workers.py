"""Builds programs in other processes, since drivers serialise builds within one.

Workers are plain subprocesses: a fork can hang in the driver, and multiprocessing would run the caller's
script again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

from dynfuse.errors import DeviceError

#: A binary, the failure of its build, or None if the worker died.
Reply = bytes | DeviceError | None

#: The runtime's __init__.py imports most of dynfuse. A worker takes that package as empty, to start fast.
_WORKER_SCRIPT = f"""
import importlib.util, sys
sys.modules["dynfuse.runtime"] = importlib.util.module_from_spec(importlib.util.find_spec("dynfuse.runtime"))
importlib.import_module("{__name__}").serve()
"""
#: A process's first build loads the driver's compiler, which takes as long as a few builds.
_EMPTY_PROGRAM = "kernel void run() {}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Takes sources from `pending`, which the caller may draw on too, and puts a reply for each.

    A worker takes nothing until it has started, so one that is slow to start, or can't, holds nothing up.
    Without `pending`, they stand by until `assign` gives it.
    """

    def __init__(self, count: int, compiler: object, pending: deque[str] | None = None) -> None:
        self.replies: SimpleQueue[tuple[str, Reply]] = SimpleQueue()
        self._pending = deque[str]()
        self._assigned = threading.Event()
        self._compiler = compiler
        self._running: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._count = count
        if pending is not None:
            self.assign(0, pending)

    def __enter__(self) -> Self:
        self._start(self._count)
        return self

    def assign(self, count: int, pending: deque[str]) -> None:
        """Starts more workers, if there are fewer than `count`."""
        self._pending = pending
        self._assigned.set()
        self._start(count)

    def _start(self, count: int) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        with suppress(OSError):  # With fewer workers the caller only builds more itself.
            for _ in range(count - len(self._running)):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _WORKER_SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                )
                thread = threading.Thread(target=self._feed, args=(process,), daemon=True)
                thread.start()
                self._running.append((process, thread))

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pending.clear()
        self._assigned.set()
        for process, _thread in self._running:
            process.kill()
        for _process, thread in self._running:
            thread.join()

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        def ask(request: object) -> Reply:
            assert process.stdin and process.stdout
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply: Reply = pickle.load(process.stdout)
            return reply

        with suppress(OSError, EOFError, pickle.UnpicklingError), process:
            ask(self._compiler)
            if not self._assigned.is_set():
                ask(_EMPTY_PROGRAM)
                self._assigned.wait()
            while (source := take(self._pending)) is not None:
                reply = None
                try:
                    reply = ask(source)
                finally:
                    self.replies.put((source, reply))


def serve() -> None:
    """A worker's side: it reads a compiler from standard input, and then answers each source there."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the driver prints must not end up among the replies.

    def answer(reply: Reply) -> None:
        pickle.dump(reply, replies)
        replies.flush()

    compiler = pickle.load(requests)
    answer(None)
    while requests.peek(1):
        try:
            _, binary = compiler.build(pickle.load(requests))
            answer(binary)
        except DeviceError as error:
            answer(error)


def take(pending: deque[str]) -> str | None:
    try:
        return pending.popleft()
    except IndexError:
        return None
