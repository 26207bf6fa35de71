import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from dynfuse import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.spec.data import rows as reader
from dynfuse.spec.data.examples import ArrayExamples
from tests.support.specs import load, reading

SAVERS = {
    "a.npy": np.save,
    "big-endian.npy": lambda name, array: np.save(name, array.astype(array.dtype.newbyteorder(">"))),
    "column-major.npy": lambda name, array: np.save(name, np.asfortranarray(array)),
    "a.npz": lambda name, array: np.savez(name, before=[1], x=array),
    "compressed.npz": lambda name, array: np.savez_compressed(name, x=array),
    "a.safetensors": lambda name, array: save_file({"before": np.ones(3), "x": array}, name),
}
STREAMED = ["a.npy", "a.npz", "a.safetensors"]
on_linux = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")


def examples_of(name, array, dtype=None):
    SAVERS[name](name, array)
    spec = load(reading(name, dtype))
    return spec.source("x").examples(spec.inputs["x"].tensor)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def choices(count):
    """Runs that are read as blocks, single rows, both at once, and repeats."""
    order = np.random.default_rng(0).permutation(count)
    return np.arange(count), order, order[:9], np.r_[order[:9], : count // 2], order[[0, 0]], order[:0]


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("shape", [(1000,), (700, 25, 31), (4, 0)])
def test_a_file_gives_the_rows_that_are_asked_for(name, shape):
    array = counting(*shape)
    examples = examples_of(name, array, "i64")
    assert (examples.is_array, examples.shape_of(1)) == (True, shape[1:])
    for rows in choices(len(array)):
        np.testing.assert_array_equal(examples.take(rows), array[rows].astype(np.int64), strict=True)


@pytest.mark.parametrize("name", STREAMED)
def test_a_file_is_not_held_in_memory(name):
    SAVERS[name](name, counting(2000, 1000))
    spec = load(reading(name))
    tracemalloc.start()
    spec.source("x").examples(spec.inputs["x"].tensor).take(np.arange(0, 2000, 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(name).stat().st_size / 10


@pytest.mark.parametrize("name", STREAMED)
@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 500), lambda path: os.utime(path, (0, 0)), os.unlink]
)
def test_a_file_that_changes_during_a_run_is_an_error(name, change):
    examples = examples_of(name, counting(100, 100))
    change(name)
    with pytest.raises(SpecError, match=f"tensor 'x': .*{name}"):
        examples.take(np.array([99]))


@pytest.mark.parametrize("most", [None, 1000])
def test_rows_are_read_without_preadv_and_in_parts(monkeypatch, most):
    def read(file, buffers, position):
        return reader._seek_and_read(file, [buffers[0][:most]], position)

    monkeypatch.setattr(reader, "_preadv", read)
    examples = examples_of("a.npy", array := counting(700, 500))
    for chosen in choices(700):
        np.testing.assert_array_equal(examples.take(chosen), array[chosen])


def test_a_value_that_does_not_fit_names_its_tensor():
    with pytest.raises(SpecError, match=r"tensor 'x': .* the value 200 would change"):
        examples_of("a.npy", counting(300), "i8").take(np.array([5, 200]))


def mapped(mode="r"):
    np.save("a.npy", counting(700, 25, 31))
    return np.load("a.npy", mmap_mode=mode)


def resident_kilobytes(name):
    maps = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(rf"{re.escape(str(Path(name).absolute()))}\n(?:.*\n)*?Rss: +(\d+)", maps)))


@on_linux
@pytest.mark.parametrize(
    "view",
    [
        np.asarray,
        lambda array: array[100::2, 1:, 3],
        lambda array: array.transpose(0, 2, 1),
        lambda array: np.lib.stride_tricks.sliding_window_view(array.reshape(-1)[:5000], 64),
    ],
)
def test_a_memory_map_is_read_without_making_its_pages_resident(view):
    examples, wanted = ArrayExamples(view(mapped()), DType.I32), view(counting(700, 25, 31))
    for rows in choices(len(wanted)):
        np.testing.assert_array_equal(examples.take(rows), wanted[rows], strict=True)
    assert resident_kilobytes("a.npy") == 0
    assert examples.array[0].any()
    assert resident_kilobytes("a.npy") > 0


@pytest.mark.parametrize("view", [np.transpose, lambda array: array[::-1], lambda array: array[:, ::-1]])
def test_any_other_view_of_a_memory_map_gives_its_own_rows(view):
    array, rows = view(mapped()), np.array([7, 2])
    np.testing.assert_array_equal(ArrayExamples(array, DType.I32).take(rows), array[rows])


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_what_was_written_to_a_memory_map_is_read(mode):
    array = mapped(mode)
    array[3] = -1
    assert (ArrayExamples(array, DType.I32).take(np.array([3])) == -1).all()


def test_a_memory_map_outlives_its_file():
    array = mapped()
    np.save("new.npy", np.zeros_like(array))
    Path("new.npy").replace("a.npy")
    np.testing.assert_array_equal(ArrayExamples(array, DType.I32).take(np.array([3])), array[[3]])


@on_linux
def test_a_memory_map_whose_file_is_cut_short_is_an_error():
    examples = ArrayExamples(mapped(), DType.I32)
    os.truncate("a.npy", 500)
    with pytest.raises(SpecError, match=r"a\.npy' has changed"):
        examples.take(np.array([600]))
