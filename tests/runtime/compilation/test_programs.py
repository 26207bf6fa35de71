import os
import subprocess
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from dynfuse.kernels.code import Launch
from dynfuse.runtime import DiskCache, open_device
from dynfuse.runtime.compilation.programs import Programs
from dynfuse.runtime.compilation.workers import Workers
from dynfuse.runtime.devices.probes.prober import Prober
from dynfuse.runtime.opencl.compiler import OpenClCompiler
from dynfuse.runtime.opencl.launcher import OpenClLauncher


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    open_device()
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path))


def source(value):
    return f"kernel void entry(global int *result) {{ *result = {value}; }}"


def fresh_programs():
    device = open_device()
    return Programs(device.info, device.compiler)


def answer(programs, value):
    device = open_device()
    prober = Prober(OpenClLauncher(device.context, programs, None))
    return prober.result(source(value), Launch("entry", 1, 1), [], np.zeros(1, np.int32)).item()


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_failures_are_returned_with_their_logs_and_nothing_is_printed(capfd):
    programs = fresh_programs()
    failures = programs.build_all([source("misspelt"), source("1.5f / 0 > 1 ? 7 : 1 / 0"), source(7)])
    assert list(failures) == [source("misspelt")]
    assert "misspelt" in failures[source("misspelt")].cause
    assert answer(programs, 7) == 7
    assert capfd.readouterr() == ("", "")


def test_a_damaged_binary_is_rebuilt_and_a_sound_one_is_not(tmp_path, monkeypatch):
    if open_device().info.is_pocl:
        pytest.skip("PoCL keeps its own cache")
    assert answer(fresh_programs(), 5) == 5
    [entry] = entries(tmp_path)
    entry.write_bytes(entry.read_bytes()[:-9])
    assert answer(fresh_programs(), 5) == 5
    monkeypatch.delattr(OpenClCompiler, "build")
    assert answer(fresh_programs(), 5) == 5


def test_workers_reply_with_binaries_and_logs():
    compiler = OpenClCompiler(open_device().info.address, "", gives_binaries=True)
    with Workers(1, compiler, deque([source(3), source("misspelt")])) as workers:
        replies = dict(workers.replies.get(timeout=120) for _ in range(2))
    assert compiler.load(replies[source(3)]).all_kernels()[0].function_name == "entry"
    assert "misspelt" in replies[source("misspelt")].cause


def test_a_worker_imports_only_what_its_compiler_needs():
    class Census:
        """Stands for a compiler, once it is unpickled in a worker. Its sources are Python's expressions."""

        def __reduce__(self):
            return eval, ("__import__('types').SimpleNamespace(build=lambda text: (0, eval(text)))",)

    listing = "__import__('dynfuse.runtime.cuda.compiler') and list(__import__('sys').modules)"
    with Workers(1, Census(), deque([listing])) as workers:
        _, modules = workers.replies.get(timeout=120)
    assert "dynfuse.runtime.cuda.api" in modules
    assert not {"dynfuse.ir", "dynfuse.runtime.devices", "jinja2", "ml_dtypes", "pydantic"} & set(modules)


def test_a_batch_is_shared_with_workers(tmp_path):
    if open_device().info.is_pocl:
        pytest.skip("PoCL builds in one process")

    def leave_it_to_the_worker(_label, done, _total):
        while done == 0 and not workers[0].replies.qsize():
            time.sleep(0.05)

    workers = []
    enter = Workers.__enter__
    programs = fresh_programs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workers, "__enter__", lambda self: workers.append(self) or enter(self))
        patch.setattr(Programs, "_worker_count", lambda *_: 1)
        assert not programs.build_all(map(source, range(4)), leave_it_to_the_worker)
    assert [answer(programs, value) for value in range(4)] == [0, 1, 2, 3]
    assert len(entries(tmp_path)) == 4


def test_workers_that_cannot_start_hold_nothing_up(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    monkeypatch.setattr(Programs, "_worker_count", lambda *_: 2)
    programs = fresh_programs()
    assert not programs.build_all([source(1), source(2)])
    assert answer(programs, 2) == 2


def test_readers_see_only_whole_cache_entries(tmp_path):
    cache = DiskCache("section", "device")
    values = [bytes([writer]) * 100_000 for writer in range(8)]
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda value: cache.write("key", value) or cache.read("key"), values * 8))
    assert set(seen) <= set(values)
    assert len(entries(tmp_path)) == 1
    assert DiskCache("section", "other device").read("key") is None


def test_a_bounded_cache_drops_what_has_gone_unused_the_longest(tmp_path):
    cache = DiskCache("section", most_bytes=3500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(cache._path(key), (age, age))
    assert cache.read("a")
    cache.write("d", bytes(1000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]


def test_a_build_keeps_all_its_programs_but_few_earlier_ones():
    built = []
    compiler = SimpleNamespace(
        settings=(), gives_binaries=False, build=lambda text: (built.append(text) or text.upper(), None)
    )
    programs, large = Programs(open_device().info, compiler), [f"large {n:03}" for n in range(500)]
    assert not programs.build_all(large)
    assert [programs.get(text) for text in large] == [text.upper() for text in large]
    assert not programs.build_all([*large, "one more"])
    assert built == [*large, "one more"]

    built.clear()
    for text in ("large 007", "small", "large 007", "large 499", "large 008"):
        programs.get(text)
    assert built == ["small", "large 008"]


@pytest.fixture
def started(monkeypatch):
    """The workers' processes. Only the one that is expected is worth starting."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **named: processes.append(start(*given, **named)) or processes[-1]
    )
    monkeypatch.setattr(Programs, "_worker_count", lambda _, missing: missing // 8)
    return processes


def test_a_worker_that_stands_by_shares_the_next_build(started):
    if open_device().info.is_pocl:
        pytest.skip("PoCL builds in one process")

    def leave_it_to_the_worker(_label, done, _total):
        while done == 0 and not replies.qsize() and started[0].poll() is None:
            time.sleep(0.05)

    programs = fresh_programs()
    with programs.expecting_builds(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(OpenClCompiler, "build")
        replies = programs._standby.replies
        assert not programs.build_all([source(9)], leave_it_to_the_worker)
    assert answer(programs, 9) == 9
    assert [process.returncode is None for process in started] == [False]


def test_a_worker_that_stands_by_ends_once_the_programs_are_found(started):
    programs = fresh_programs()
    programs.get(source(6))
    with programs.expecting_builds():
        assert not programs.build_all([source(6)])
        assert [process.returncode is None for process in started] == [False]


def test_a_worker_stands_by_only_once_and_ends_if_planning_fails(started):
    programs = fresh_programs()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), programs.expecting_builds():
            raise KeyboardInterrupt
        assert [process.returncode is None for process in started] == [False]
    assert answer(programs, 4) == 4
    assert len(started) == 1
