"""Long and concurrent use of pipelines."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import dynfuse
from dynfuse.runtime.opencl import launches

SPEC = {
    "params": {"rows": 3},
    "tensors": {
        "x": {"shape": ["$rows", 8]},
        "i": {"dtype": "i32", "shape": [2]},
        "w": {"shape": [8, 8], "constant": True, "data": {"random": "normal"}},
        "y": {"memory": "core"},
    },
    "operators": ["y = gather(softmax(x, axis=0) * relu(w)[0], i)"],
}
INPUTS = {"x": np.ones((3, 8), np.float32), "i": np.array([0, 2], np.int32)}


@pytest.fixture
def held(monkeypatch):
    """Gives the numbers of live device buffers and kernel objects, and of Python's blocks of memory."""
    alive = weakref.WeakSet()

    class Token:
        pass

    for module, name in ((cl, "Buffer"), (launches, "KernelObject")):

        class Counted(getattr(module, name)):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.token = Token()
                alive.add(self.token)

        monkeypatch.setattr(module, name, Counted)

    def count():
        on_device = len(alive)  # Before a collection, which device memory must not have to wait for.
        gc.collect()
        sys._clear_type_cache()
        return on_device, sys.getallocatedblocks()

    return count


def test_ten_thousand_runs_leak_nothing(held):
    pipeline = dynfuse.compile(SPEC)
    for _ in range(100):
        pipeline.run(INPUTS)
    objects, blocks = held()
    for _ in range(10_000):
        pipeline.run(INPUTS)
    objects_after, blocks_after = held()
    assert objects_after == objects > 0
    assert blocks_after - blocks < 1000, "a leak would cost a block or more for each run"


def test_two_hundred_pipelines_leak_nothing(held):
    for _ in range(20):
        dynfuse.compile(SPEC).run(INPUTS)
    _, blocks = held()
    for _ in range(200):
        dynfuse.compile(SPEC).run(INPUTS)
    objects_after, blocks_after = held()
    assert objects_after == 0
    assert blocks_after - blocks < 200, "a leak would cost a block or more for each pipeline"


def test_threads_with_new_shapes_and_bad_indices_get_their_own_results():
    pipeline = dynfuse.compile(SPEC)

    def check(turn):
        x = np.random.default_rng(turn).standard_normal((3 + turn % 3, 8), np.float32)
        if turn % 7 == 0:
            with pytest.raises(dynfuse.SpecError, match="out of range"):
                pipeline.run({"x": x, "i": np.array([0, 9], np.int32)})
        inputs = {"x": x, "i": np.array([turn % 3, -1], np.int32)}
        wanted = dynfuse.run_reference(SPEC, inputs)["y"]
        np.testing.assert_allclose(pipeline.run(inputs)["y"], wanted, rtol=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(200)))
