"""The CUDA launcher, against a stand-in for the library of the driver. test_cuda_gpu.py has the real one."""

import gc
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl.array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dynfuse
from dynfuse.kernels.code import Launch
from dynfuse.pipeline import Engine, step_counter
from dynfuse.runtime import Device, LauncherName, open_device
from dynfuse.runtime.cuda.launcher import CudaLauncher
from dynfuse.runtime.devices import selection
from dynfuse.runtime.devices.probes import self_checks
from dynfuse.runtime.dlpack import DeviceType, from_dlpack
from dynfuse.runtime.opencl.compiler import OpenClCompiler
from dynfuse.target import TargetName
from tests.support.cuda_stand_in import PRIMARY_CONTEXT, PTX, ForeignArray, StandIn
from tests.support.loops import COUNTER, as_lists, counted

#: Three kernels, of which the first two are independent.
SPEC = {
    "tensors": {
        "x": {"shape": [4, 8], "dtype": "f32"},
        "w": {"shape": [8], "constant": True, "data": {"fill": 2}},
        "rows": {"memory": "auxiliary", "materialize": True},
        "columns": {"memory": "auxiliary", "materialize": True},
        "y": {},
    },
    "operators": [
        "rows = sum(x, axis=1, keepdims=true)",
        "columns = max(x, axis=0)",
        "y = rows + columns * (w + 1)",
    ],
}
X = np.arange(32, dtype=np.float32).reshape(4, 8)


def wanted(x):
    return x.sum(1, keepdims=True) + x.max(0) * 3


def test_a_run_is_one_graph_with_only_the_edges_that_it_needs(cuda):
    binding = dynfuse.compile(SPEC).bind({"x": X})
    binding.launch()
    assert_array_equal(binding.outputs()["y"], wanted(X))
    rows, columns, y = cuda.last_graph.launches
    assert set(cuda.last_graph.edges) == {(rows, y), (columns, y)}

    cuda.calls.clear()
    binding.update({"x": -X})
    binding.launch()
    assert [name for name in cuda.calls if "Graph" in name or "Launch" in name] == ["cuGraphLaunch"]
    assert_array_equal(binding.outputs()["y"], wanted(-X))


def test_a_reused_slot_is_not_written_before_its_readers_finish(cuda):
    names = "abcdef"
    formulas = [
        "a = x + 1",
        "b = transpose(a)",
        "c = x * 2",
        "d = transpose(c)",
        "e = x - 5",
        "f = transpose(e)",
    ]
    tensors = {name: {"memory": "auxiliary", "materialize": True} for name in names}
    spec = {"tensors": {"x": {}, "y": {}, **tensors}, "operators": [*formulas, "y = b + d * f"]}
    assert_array_equal(dynfuse.compile(spec).run({"x": X})["y"], (X + 1 + X * 2 * (X - 5)).T)


def test_ptx_is_cached(cuda, monkeypatch):
    dynfuse.compile(SPEC)
    selection._opened.clear()
    monkeypatch.delattr(OpenClCompiler, "ptx")
    assert_array_equal(dynfuse.compile(SPEC, launcher="cuda").run({"x": X})["y"], wanted(X))


@pytest.mark.parametrize("contexts", [[], [7], [PRIMARY_CONTEXT]])
def test_a_threads_context_is_left_as_it_was_and_switched_only_if_it_must_be(cuda, contexts):
    binding = dynfuse.compile(SPEC).bind({"x": X})
    binding.launch()
    cuda.contexts[:] = contexts
    cuda.calls.clear()
    binding.launch()
    assert ("cuCtxPushCurrent_v2" in cuda.calls) == (contexts != [PRIMARY_CONTEXT])
    with pytest.raises(dynfuse.SpecError, match="too little free memory"):
        open_device().launcher().allocate(1 << 40)
    assert_array_equal(binding.outputs()["y"], wanted(X))
    assert cuda.contexts == contexts
    cuda.contexts.clear()


def test_a_kernel_that_does_not_wait_itself_starts_after_its_predecessors_end(cuda, monkeypatch):
    pipeline, load = dynfuse.compile(SPEC), CudaLauncher.load
    pipeline.run({"x": X})
    assert cuda.last_graph.overlapping == cuda.last_graph.edges

    def without_wait(*arguments):
        (module := load(*arguments)).awaits_predecessors = False
        return module

    monkeypatch.setattr(CudaLauncher, "load", without_wait)
    dynfuse.compile(SPEC).run({"x": X})
    assert len(cuda.last_graph.edges) == 2 and not cuda.last_graph.overlapping


@pytest.mark.parametrize(("earlier", "later", "port"), [(False, True, 2), (True, True, 1), (False, False, 1)])
def test_a_kernel_that_works_before_it_waits_starts_with_its_predecessor(cuda, earlier, later, port):
    tensors, operators = {"x": {}, "y": {}}, ["y = cumsum(cumsum(x, axis=0), axis=1)"]
    binding = dynfuse.compile({"tensors": tensors, "operators": operators}).bind({"x": X})
    executor = binding._stepper.executor
    for kernel, starts_successors in zip(executor.plan.kernels, (earlier, later), strict=True):
        executor.workload.programs[kernel.source].starts_successors = starts_successors
    binding.launch()
    assert cuda.last_graph.ports == [port]


@pytest.mark.parametrize(("is_brief", "launch"), [(True, "cuGraphLaunch"), (False, "cuLaunchKernel")])
def test_a_lone_kernel_is_a_graph_only_if_it_is_brief(cuda, is_brief, launch):
    pipeline = dynfuse.compile({"tensors": {"x": {}, "y": {}}, "operators": ["y = -x"]})
    binding = pipeline.bind({"x": X})
    for module in binding._stepper.executor.workload.programs.values():
        module.awaits_predecessors = is_brief
    binding.launch()
    binding.update({"x": cuda.array(X + 1)})
    cuda.calls.clear()
    binding.launch()
    assert [name for name in cuda.calls if "Launch" in name] == [launch]
    assert_array_equal(binding.outputs()["y"], -X - 1)


def test_a_failed_self_check_falls_back_with_a_warning(cuda, monkeypatch):
    monkeypatch.setattr(StandIn, "GraphAddDependencies", StandIn._nothing)
    with pytest.warns(UserWarning, match="the launcher cuda is not used.*values wrong"):
        pipeline = dynfuse.compile(SPEC)
    cuda.calls.clear()
    assert_array_equal(pipeline.run({"x": X})["y"], wanted(X))
    assert "cuGraphLaunch" not in cuda.calls
    with pytest.raises(dynfuse.DeviceError, match="the launcher cuda can't be used"):
        dynfuse.compile(SPEC, launcher="cuda")


def test_an_old_driver_is_named(cuda, monkeypatch):
    monkeypatch.delattr(StandIn, "GraphAddKernelNode")
    with pytest.warns(UserWarning, match="too old: it lacks cuGraphAddKernelNode"):
        dynfuse.compile(SPEC)


def test_a_launcher_that_does_not_exist_or_apply_is_refused():
    with pytest.raises(dynfuse.SpecError, match="unknown launcher 'metal'"):
        dynfuse.compile(SPEC, launcher="metal")
    with pytest.raises(dynfuse.DeviceError, match="not a GPU under NVIDIA's own driver"):
        dynfuse.compile(SPEC, device="cpu", launcher="cuda")


@pytest.mark.parametrize(("flags", "launcher"), [("", "cuda"), ("--launcher opencl", "opencl")])
def test_the_report_names_the_launcher(cli, cuda, flags, launcher):
    Path("spec.yaml").write_text(json.dumps(SPEC))
    np.save("x.npy", X)
    report = cli(f"run spec.yaml --input x=x.npy --check --json {flags}").json
    assert (report["status"], report["device"]["launcher"]) == ("passed", launcher)
    assert all(kernel["time_us"] > 0 for kernel in report["kernels"])


def test_a_failed_allocation_leaves_nothing_behind(cuda):
    pipeline = dynfuse.compile(SPEC)
    cuda.free_bytes = before = X.nbytes + 8
    with pytest.raises(dynfuse.SpecError, match="too little free memory to allocate"):
        pipeline.run({"x": X})
    gc.collect()
    assert cuda.free_bytes == before
    cuda.free_bytes = 1 << 20
    assert_array_equal(pipeline.run({"x": X})["y"], wanted(X))


def test_dropping_a_pipeline_releases_all_that_it_made_without_a_collection(cuda):
    dynfuse.compile(SPEC).run({"x": X})
    gc.collect()
    modules = set(cuda.alive)
    gc.disable()
    try:
        dynfuse.compile(SPEC).run({"x": X})
        assert set(cuda.alive) == modules
    finally:
        gc.enable()


def test_memory_that_another_library_holds_idle_is_asked_for(cuda, monkeypatch):
    pipeline, cuda.free_bytes = dynfuse.compile(SPEC), 0
    allocator = SimpleNamespace(empty_cache=lambda: setattr(cuda, "free_bytes", 1 << 20))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=allocator))
    assert_array_equal(pipeline.run({"x": X})["y"], wanted(X))


def test_a_result_that_is_dropped_during_a_capture_is_freed_after_it(cuda):
    pipeline = dynfuse.compile(SPEC)
    results = [pipeline.run({"x": X}, on_device=True) for _ in range(2)]
    before, cuda.is_capturing = cuda.free_bytes, True
    results.pop()
    during, cuda.is_capturing = cuda.free_bytes, False
    results.pop()
    assert (during, cuda.free_bytes) == (before, before + 2 * X.nbytes)


def test_threads_get_their_own_results(cuda):
    pipeline = dynfuse.compile(SPEC)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda shift: pipeline.run({"x": X + shift})["y"], range(16)))
    assert_array_equal(results, [wanted(X + shift) for shift in range(16)])


@pytest.mark.parametrize("offset", [0, 1])
def test_gpu_arrays_are_used_in_place_and_in_order(cuda, offset):
    x, y = cuda.array(X, offset), cuda.array(0 * X, offset)
    binding = dynfuse.compile(SPEC).bind({"x": x}, {"y": y})
    x.host[...] = -X
    cuda.calls.clear()
    binding.launch()
    assert_array_equal(y.host, wanted(-X))
    assert x.streams == y.streams == [1, 1]
    assert "cuMemcpyHtoD_v2" not in cuda.calls and "cuMemcpyDtoH_v2" not in cuda.calls
    assert cuda.calls.count("cuMemcpyDtoDAsync_v2") == 2 * offset


def test_run_on_device_gives_new_arrays_and_keeps_none_of_the_callers(cuda):
    pipeline = dynfuse.compile(SPEC)
    first = pipeline.run({"x": cuda.array(X)}, on_device=True)["y"]
    cuda.calls.clear()
    x = cuda.array(-X)
    second, alive = pipeline.run({"x": x}, on_device=True)["y"], weakref.ref(x)
    assert "cuGraphInstantiateWithFlags" not in cuda.calls and "cuMemcpyDtoH_v2" not in cuda.calls
    del x
    assert alive() is None
    assert_array_equal(pipeline.run({"x": X + 1})["y"], wanted(X + 1))
    del pipeline
    assert_array_equal(from_dlpack(first).get(), wanted(X))
    assert_array_equal(from_dlpack(second).get(), wanted(-X))


@pytest.mark.parametrize("launcher", [None, "opencl"])
def test_gpu_arrays_that_kernels_cannot_reach_pass_through_the_host(cuda, launcher):
    pipeline = dynfuse.compile(SPEC, launcher=launcher)
    transposed, whole = (
        ForeignArray(cuda.array(X.T.copy()).host.T),
        cuda.array(np.full((4, 16), 7, np.float32)),
    )
    binding = pipeline.bind({"x": transposed}, {"y": ForeignArray(whole.host[:, ::2])})
    binding.launch()
    binding.wait()
    assert_array_equal(whole.host[:, ::2], wanted(X))
    assert (whole.host[:, 1::2] == 7).all()
    assert_allclose(pipeline.run({"x": cuda.array(X.astype(np.float16))})["y"], wanted(X))


class FromBeforeVersion1(ForeignArray):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


def test_an_array_that_may_be_read_only_serves_only_as_an_input(cuda):
    pipeline, flagged = dynfuse.compile(SPEC), cuda.array(X)
    flagged.host.flags.writeable = False
    with pytest.raises(dynfuse.SpecError, match="output 'y' is read-only"):
        pipeline.bind({"x": X}, {"y": flagged})
    silent = FromBeforeVersion1(cuda.array(X).host)
    with pytest.raises(dynfuse.SpecError, match=r"output 'y'.*DLPack 1"):
        pipeline.bind({"x": X}, {"y": silent})
    assert_array_equal(pipeline.run({"x": silent})["y"], wanted(X))


def test_managed_memory_is_used_in_place(cuda):
    x = cuda.array(X)
    x.__dlpack_device__ = lambda: (13, 1)
    assert from_dlpack(x).device == (DeviceType.CUDA, 1)
    assert_array_equal(dynfuse.compile(SPEC).run({"x": x})["y"], wanted(X))


def test_a_result_comes_to_the_host_only_as_a_copy(cuda):
    y = dynfuse.compile(SPEC).run({"x": X}, on_device=True)["y"]
    assert_array_equal(np.from_dlpack(y, device="cpu"), wanted(X))
    with pytest.raises(BufferError, match="as a copy on the host"):
        np.from_dlpack(y, device="cpu", copy=False)


def test_an_array_is_exported_with_its_own_gpu_current(cuda):
    x, contexts = cuda.array(X), []
    export = x.__dlpack__
    x.__dlpack__ = lambda **given: contexts.extend(cuda.contexts) or export(**given)
    from_dlpack(x)
    assert contexts == [PRIMARY_CONTEXT]


def test_an_input_may_not_overlap_an_output(cuda):
    x = cuda.array(X)
    with pytest.raises(dynfuse.SpecError, match="shares device memory with output 'y'"):
        dynfuse.compile(SPEC).bind({"x": x}, {"y": x})


def test_a_binding_moves_to_opencl_when_its_outputs_are_wanted_there(cuda):
    binding = dynfuse.compile(SPEC).bind({"x": X})
    binding.launch()
    binding.update({"x": -X})
    y = binding.outputs(on_device=True)["y"]
    assert isinstance(y, pyopencl.array.Array)
    assert_array_equal(y.get(), wanted(X))
    binding.launch()
    assert_array_equal(y.get(), wanted(-X))


def test_a_binding_stays_with_the_device_outputs_that_it_has_given(cuda):
    binding = dynfuse.compile(SPEC).bind({"x": cuda.array(X)})
    binding.launch()
    y = binding.outputs(on_device=True)["y"]
    binding.update({"x": -X})
    assert binding.outputs(on_device=True)["y"] is y
    binding.launch()
    assert_array_equal(y.get(), wanted(-X))


def test_once_the_queue_is_taken_launches_are_in_order_on_it(cuda):
    pipeline = dynfuse.compile(SPEC)
    earlier, queue = pipeline.bind({"x": X}), pipeline.queue
    cuda.calls.clear()
    earlier.launch()
    earlier.update({"x": pyopencl.array.to_device(queue, -X)})
    assert_array_equal(earlier.outputs()["y"], wanted(X))
    earlier.launch()
    assert_array_equal(earlier.outputs()["y"], wanted(-X))
    assert_array_equal(pipeline.run({"x": X})["y"], wanted(X))
    assert "cuGraphLaunch" not in cuda.calls
    assert_array_equal(pipeline.run({"x": cuda.array(X)})["y"], wanted(X))
    assert "cuGraphLaunch" in cuda.calls


def test_a_fault_survives_the_move(cuda):
    spec = {"tensors": {"x": {}, "at": {}, "y": {}}, "operators": ["y = gather(x, at)"]}
    binding = dynfuse.compile(spec).bind({"x": X, "at": np.int32([9])})
    binding.launch()
    with pytest.raises(dynfuse.SpecError, match="out of range"):
        binding.outputs(on_device=True)


def test_a_forced_launcher_stays(cuda):
    pipeline = dynfuse.compile(SPEC, launcher="cuda")
    binding = pipeline.bind({"x": X})
    binding.launch()
    assert_array_equal(from_dlpack(binding.outputs(on_device=True)["y"]).get(), wanted(X))
    with pytest.raises(dynfuse.SpecError, match="a pyopencl array needs the opencl launcher"):
        binding.update({"x": pyopencl.array.to_device(pipeline.queue, X)})


def test_a_step_is_one_of_two_graphs_and_a_copy_for_each_record(cuda, monkeypatch):
    monkeypatch.delenv("DYNFUSE_POISON")
    monkeypatch.setattr(step_counter, "_BURST_SECONDS", 1000)  # The stand-in is slow.
    loop = dynfuse.compile(COUNTER).loop({"last": 12})
    loop.run(steps=8)
    loop.reset()
    loop.run(steps=1)
    cuda.calls.clear()
    assert as_lists(loop.run(steps=8)) == counted(1, 9)
    calls = [call for call in cuda.calls if "Ctx" not in call]
    assert calls[:16] == ["cuGraphLaunch", "cuMemcpyDtoDAsync_v2"] * 8
    # The guard, all the fault flags, and the five results.
    assert calls[16:] == ["cuMemcpyDtoH_v2"] * 7
    assert as_lists(loop.run()) == counted(9, 12)


def test_a_loop_reads_foreign_inputs_in_place_and_copies_foreign_states(cuda):
    last, log = cuda.array(np.array(3, np.int32)), cuda.array(np.zeros(64, np.int32), offset=1)
    loop = dynfuse.compile(COUNTER).loop({"last": last, "log": log})
    first = loop.run(on_device=True)
    last.host[...] = 6
    assert as_lists(loop.run()) == counted(3, 6)
    assert as_lists({name: from_dlpack(array).get() for name, array in first.items()}) == counted(0, 3)
    assert not log.host.any()


def declare_in_every_kernel(monkeypatch, nbytes):
    ptx = PTX.replace(b"{\n", b"{\n.shared .align 16 .b8 run_$_tile[%d];\n" % nbytes)
    monkeypatch.setattr(OpenClCompiler, "ptx", lambda _, source: ptx + source.encode())


def test_graphs_and_launches_ask_for_their_kernels_dynamic_shared_memory(cuda, monkeypatch):
    launcher = open_device().launcher()
    declare_in_every_kernel(monkeypatch, 70000)
    cuda.shared_bytes.clear()
    assert_array_equal(dynfuse.compile(SPEC).run({"x": X})["y"], wanted(X))
    launches, program = launcher.launch_list(), launcher.load("kernel void run(global int *y) { *y = 7; }")
    launches.add("alone", program, [Launch("run", 1, 1)], [y := launcher.allocate(4)], [0])
    launches.enqueue("alone")
    assert launcher.read(y, np.zeros(1, np.int32)) == 7
    assert {"cuGraphLaunch", "cuLaunchKernel"} <= set(cuda.calls)
    assert [nbytes for nbytes in cuda.shared_bytes if nbytes != 70000] == []


def test_a_kernel_with_more_local_memory_than_the_card_is_refused(cuda, monkeypatch):
    declare_in_every_kernel(monkeypatch, 100 << 10)
    with pytest.raises(dynfuse.DeviceError, match="give a kernel 102,400 bytes of local memory"):
        dynfuse.compile(SPEC).run({"x": X})


@pytest.mark.parametrize(("offered", "used"), [(99, 99), (163, 163), (227, 226)])
def test_a_plan_has_the_local_memory_of_its_launcher(cuda, monkeypatch, offered, used):
    def check_local_memory(prober, _nbytes):
        if not isinstance(prober.launcher, CudaLauncher):
            raise dynfuse.DeviceError("too much")

    cuda.most_shared_bytes = offered << 10
    monkeypatch.setattr(Device, "_offered", (TargetName.MMA,))
    monkeypatch.setattr(self_checks, "check_product", lambda *_: None)
    monkeypatch.setattr(self_checks, "check_local_memory", check_local_memory)
    device = open_device()
    assert (Engine(device, TargetName.MMA).target.local_memory, device.notes) == (used << 10, [])
    target = Engine(device, TargetName.MMA, launcher=LauncherName.OPENCL).target
    assert target.local_memory == device.info.handle.local_mem_size
    assert device.notes[-1] == "kernels can't use 99 KB of local memory under opencl: too much"
