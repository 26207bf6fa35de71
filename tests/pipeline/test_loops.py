"""Steps on a device: `Pipeline.run`, `loop` and `bind`."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array
import pytest

import dynfuse
from dynfuse import SpecError
from dynfuse.pipeline import Engine
from dynfuse.runtime import open_device
from dynfuse.runtime.opencl.launches import OpenClLaunchList
from dynfuse.tuning import choose
from dynfuse.tuning.search import search
from tests.support.loops import COUNTER, READER, as_lists, counted
from tests.support.specs import SPECS, load


@pytest.fixture(scope="module")
def counter():
    return dynfuse.compile(COUNTER, device="cpu")


@pytest.fixture(scope="module")
def reader():
    return dynfuse.compile(READER, device="cpu")


def test_the_results_are_those_of_stopping_at_until_wherever_it_falls_in_a_batch(placement):
    pipeline = dynfuse.compile(COUNTER, **placement)
    for last in [*range(1, 20), 63, 64, 1000]:
        assert as_lists(pipeline.run({"last": last})) == counted(0, min(last, 64))
    assert as_lists(dynfuse.run_reference(COUNTER, {"last": 5})) == counted(0, 5)


def test_a_loop_goes_on_after_until_and_after_a_stream_that_is_left(counter):
    loop = counter.loop({"last": 3})
    assert as_lists(loop.run()) == counted(0, 3)
    assert as_lists(loop.run(steps=2)) == counted(3, 5)
    for step in loop.stream():
        assert step.keys() == {"after", "doubled"}
        if step["after"] == 8:
            break
    assert as_lists(loop.run({"last": 12})) == counted(8, 12)
    assert [step["after"] for step in loop.stream({"last": 14})] == [13, 14]
    loop.reset()
    assert as_lists(loop.run()) == counted(0, 3)


def test_loops_and_threads_have_their_own_states(counter):
    loops = [counter.loop({"last": 0}) for _ in range(2)]
    loops[0].run(steps=5)
    assert as_lists(loops[1].run(steps=2)) == counted(0, 2)
    assert as_lists(loops[0].run(steps=2)) == counted(5, 7)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda last: as_lists(counter.run({"last": last})), range(1, 30))
        assert list(results) == [counted(0, last) for last in range(1, 30)]


def test_a_write_past_the_end_is_an_error_until_the_loop_is_reset(counter):
    loop = counter.loop({"last": 0})
    with pytest.raises(SpecError, match="written: update reaches outside"):
        loop.run(steps=65)
    with pytest.raises(SpecError, match="must be reset"):
        loop.run(steps=1)
    loop.reset()
    assert as_lists(loop.run(steps=3)) == counted(0, 3)


def test_a_fault_names_its_place():
    with pytest.raises(SpecError) as caught:
        dynfuse.compile(SPECS / "regression" / "state-write-past-end.yaml", device="cpu").run()
    assert caught.value.location.line == 8


def test_an_interrupted_loop_must_be_reset(counter, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    loop = counter.loop({"last": 0})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OpenClLaunchList, "enqueue", interrupt)
        loop.run()
    with pytest.raises(SpecError, match="interrupted"):
        loop.run()
    loop.reset()
    assert as_lists(loop.run(steps=3)) == counted(0, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"steps": 10**15}, r"tensor 'after': its record of 1,000,000,000,000,000 steps needs"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 1.5}, "a whole number"),
        ({"inputs": {"lats": 1}}, "did you mean 'last'"),
        ({"inputs": {"log": np.zeros(3, np.int32)}}, r"its shape is \[64\]"),
        ({"inputs": {"n": 9, "last": 0.5}}, "'last'"),
        ({"inputs": {"spare": 0}}, "auxiliary state"),
    ],
)
def test_bad_input_leaves_a_loop_where_it_was(counter, arguments, cause):
    loop = counter.loop({"last": 0})
    loop.run(steps=2)
    with pytest.raises(SpecError, match=cause):
        loop.run(**arguments)
    assert as_lists(loop.run(steps=2)) == counted(2, 4)


def test_inputs_may_come_with_the_first_run_and_the_callers_arrays_are_not_written(counter):
    log = pyopencl.array.zeros(counter.queue, 64, np.int32)
    last = pyopencl.array.to_device(counter.queue, np.array(2, np.int32))
    loop = counter.loop({"log": log})
    with pytest.raises(SpecError, match="'last' is not bound"):
        loop.run()
    assert as_lists(loop.run({"last": last})) == counted(0, 2)
    last.set(np.array(5, np.int32))
    assert as_lists(
        {name: np.from_dlpack(each) for name, each in loop.run(on_device=True).items()}
    ) == counted(2, 5)
    assert not log.get().any()


def test_each_launch_of_a_binding_is_a_run_from_the_start(counter):
    log = np.empty(64, np.int32)
    binding = counter.bind({"last": 5}, outputs={"log": log})
    binding.launch()
    binding.launch()
    binding.update({"last": 7})
    assert as_lists(binding.outputs()) == counted(0, 5)
    binding.launch()
    binding.wait()
    assert log.tolist() == counted(0, 7)["log"]


def test_a_binding_raises_a_fault_with_its_outputs_and_stays_usable(counter):
    binding = counter.bind({"last": 2, "n": 64})
    binding.launch()
    with pytest.raises(SpecError, match="update reaches outside"):
        binding.outputs()
    binding.update({"n": 0})
    binding.launch()
    assert as_lists(binding.outputs()) == counted(0, 2)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 9])
def test_a_first_step_has_its_own_shapes(reader, length):
    inputs = {"tokens": np.arange(1, length + 1)}
    assert as_lists(reader.run(inputs)) == as_lists(dynfuse.run_reference(READER, inputs))


def test_a_loop_takes_a_second_prompt_of_any_length(reader):
    loop = reader.loop({"tokens": [1, 2, 3]})
    first = as_lists(loop.run(steps=1))
    assert (first["token"], first["echo"], first["tokens"]) == ([[6]], [2, 4, 6], [6])
    assert as_lists(loop.run({"tokens": [1] * 6}, steps=2))["token"] == [[12], [24]]
    assert as_lists(loop.run({"tokens": [5]}, steps=1))["token"] == [[29]]
    last = as_lists(loop.run({"tokens": [1, 1]}, steps=1))
    assert (last["token"], last["echo"], last["position"]) == ([[31]], [2, 2], 13)
    loop.reset()
    assert as_lists(loop.run(steps=1)) == first


def test_a_watcher_gets_each_recorded_value_once():
    spec, seen = load(COUNTER), []
    stepper = Engine(open_device("cpu")).stepper()
    stepper.start(spec, {"last": np.array(30)})
    counter = stepper.run(50, lambda so_far, records: seen.append((so_far.taken, records["after"].tolist())))
    assert seen[0] == (1, [1]) and counter.taken == 30
    assert all(values[-1] == taken for taken, values in seen)
    assert [value for _, values in seen for value in values] == list(range(1, 31))


def test_later_steps_are_tuned_halfway_through_a_run(monkeypatch):
    positions = []

    def watched(planner, device, constants, inputs, *rest):
        positions.append(int(inputs["position"]))
        return search(planner, device, constants, inputs, *rest)

    monkeypatch.setattr(choose, "search", watched)
    spec = {**READER, "steps": 6, "params": {"length": 3}}
    spec["tensors"] = READER["tensors"] | {"tokens": READER["tensors"]["tokens"] | {"data": {"fill": 1}}}
    pipeline = dynfuse.compile(spec, device="cpu", target="portable", tune=True)
    assert sorted(positions) == [0, 5]
    assert as_lists(pipeline.run()) == as_lists(dynfuse.run_reference(spec))


def test_a_dropped_loop_and_pipeline_free_their_memory_without_a_collection():
    pipeline = dynfuse.compile(COUNTER, device="cpu")
    loop = pipeline.loop({"last": 2})
    loop.run()
    pipeline.run({"last": 2})
    workload = weakref.ref(loop._stepper.executor.workload)
    gc.disable()
    try:
        del loop, pipeline
        assert workload() is None
    finally:
        gc.enable()


def test_the_manual(tmp_path):
    page = (SPECS.parent / "docs/loops.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    (path := tmp_path / "smoothing.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    change = dynfuse.compile(path, device="cpu").run()["change"]
    assert change[-1] < 1e-3 <= change[-2]
