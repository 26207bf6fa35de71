"""Runs jobs side by side, each in a process of its own. They share the GPU through a lock."""

import fcntl
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TextIO

from benchmarks.rows import ROOT
from dynfuse.runtime.workers import usable_cores


class GpuLock:
    """Shared by those who only compute on the GPU, and exclusive for one who times something."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def shared(self) -> AbstractContextManager[None]:
        return self._held(fcntl.LOCK_SH)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._held(fcntl.LOCK_EX)

    def seize(self) -> None:
        """Wait for the GPU, and keep it until the job ends."""
        fcntl.flock(self._file, fcntl.LOCK_EX)

    @contextmanager
    def _held(self, mode: int) -> Iterator[None]:
        fcntl.flock(self._file, mode)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


Job = Callable[[GpuLock], Any]


class WorkerError(Exception):
    """Its message is all that the worker printed."""

    @property
    def cause(self) -> str:
        return " ".join(str(self).split())[-300:]


def add_details(path: Path, *lines: str) -> None:
    """In one write, since all workers add to the same file."""
    with path.open("ab", buffering=0) as file:
        file.write("\n".join(["", *lines, ""]).encode())


def side_by_side(jobs: Mapping[str, Job]) -> Iterator[tuple[str, Any]]:
    """Each job's name, as it ends, with its result or a WorkerError. Jobs start in their order."""
    # Inductor would start a compiler for every core, in every worker.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_NUM_THREADS": "2"} | os.environ

    def work(job: Job, path: Path) -> Any:
        path.write_bytes(pickle.dumps(job))
        log = path.with_suffix(".log")
        with log.open("wb") as output:
            command = [sys.executable, "-m", "benchmarks.workers", path]
            code = subprocess.call(command, env=environment, cwd=ROOT, stdout=output, stderr=output)
        if path.with_suffix(".result").exists():
            return pickle.loads(path.with_suffix(".result").read_bytes())
        return WorkerError(f"{log.read_text(errors='replace')}(exit status {code})")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(usable_cores()) as threads:
        names = {
            threads.submit(work, job, Path(folder, str(number))): name
            for number, (name, job) in enumerate(jobs.items())
        }
        try:
            for future in as_completed(names):
                yield names[future], future.result()
        finally:
            threads.shutdown(cancel_futures=True)


if __name__ == "__main__":
    job_path = Path(sys.argv[1])
    with job_path.with_name("gpu.lock").open("a") as lock_file:
        result = pickle.loads(job_path.read_bytes())(GpuLock(lock_file))
    job_path.with_suffix(".result").write_bytes(pickle.dumps(result))
