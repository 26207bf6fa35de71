"""The way that CUDA tensors take, with CPU tensors that pass for them, against the driver's stand-in."""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dynfuse
from dynfuse.runtime import dlpack, open_device
from dynfuse.runtime.cuda.launcher import CudaBuffer, CudaLauncher
from dynfuse.runtime.devices.selection import open_cuda_device
from dynfuse.torch import arrays
from dynfuse.torch.arrays import Layout
from dynfuse.torch.segments import calls, instance
from tests.support.cuda_stand_in import ForeignArray
from tests.support.torch_models import assert_matches, compiled


@pytest.fixture(autouse=True)
def streams(cuda, monkeypatch):
    """PyTorch's, whose waits are recorded among the driver's calls."""
    at, array, pool = CudaLauncher.at, Layout.array, []

    def sized_at(launcher, address, nbytes):
        ForeignArray.sizes[address] = nbytes
        return at(launcher, address, nbytes)

    def sized_array(layout, tensor, **named):
        ForeignArray.sizes[tensor.data_ptr()] = tensor.nbytes
        return array(layout, tensor, **named)

    def allocate_for_graph(_, nbytes):
        pool.append(cuda.array(np.full(nbytes + 256, 0xFF, np.uint8)))
        start = pool[-1].host.ctypes.data
        ForeignArray.sizes |= {start + offset: nbytes - offset for offset in range(0, nbytes, 32)}
        return CudaBuffer(start)

    def from_capsule(capsule):
        flags, _ = dlpack._contents(capsule)
        return torch.frombuffer((ctypes.c_int32 * flags.shape[0]).from_address(flags.data), dtype=torch.int32)

    def stream(name):
        return SimpleNamespace(
            name=name, wait_stream=lambda other: cuda.calls.append(f"{name} waits for {other.name}")
        )

    made = SimpleNamespace(default=stream("default"), side=stream("side"))
    made.current = made.default
    monkeypatch.setattr(CudaLauncher, "at", sized_at)
    monkeypatch.setattr(Layout, "array", sized_array)
    monkeypatch.setattr(arrays, "place_of", lambda _: (dlpack.DeviceType.CUDA, 1))
    monkeypatch.setattr(calls, "allocate", allocate_for_graph)
    monkeypatch.setattr(instance, "is_on_cuda", lambda _: True)
    monkeypatch.setattr(torch, "from_dlpack", from_capsule)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: cuda.is_capturing)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: made.default)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: made.current)
    monkeypatch.setattr(
        torch._C,
        "_cuda_getCurrentRawStream",
        lambda _: int(made.current is made.side or cuda.is_capturing),
        raising=False,
    )
    open_device().launcher()
    cuda.calls.clear()
    with torch.no_grad():
        yield made
    torch.compiler.reset()  # While the driver that made its memory is still there.


def test_nothing_is_copied_and_later_calls_never_wait(cuda):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16))
    fast, inputs = compiled(model), [torch.randn(3, 8) for _ in range(20)]
    results = [fast(inputs[0])]
    assert not [call for call in cuda.calls if call.startswith("cuMemcpy")]
    cuda.calls.clear()
    results += map(fast, inputs[1:])
    assert not {"cuMemAlloc_v2", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuStreamSynchronize"} & {*cuda.calls}
    assert cuda.calls.count("cuGraphLaunch") == 19
    assert_matches(results, list(map(model, inputs)))


def test_results_that_are_constant_and_weights_that_change():
    model = nn.Linear(4, 4)

    def function(x):
        return model(x), model.weight * 2, model.bias.clone(), torch.arange(100)

    fast, x = compiled(function), torch.randn(2, 4)
    for _ in range(3):
        assert_matches([fast(x), fast(x)], [function(x)] * 2)
        model.weight.data.add_(1)


def test_a_launch_is_in_order_with_the_current_stream(cuda, streams):
    fast, x = compiled(torch.sin), torch.randn(8)
    fast(x)
    streams.current = streams.side
    cuda.calls.clear()
    assert_matches(fast(x), x.sin())
    order = [call for call in cuda.calls if "waits" in call or "Launch" in call]
    assert order == ["default waits for side", "cuGraphLaunch", "side waits for default"]


def test_only_the_kernels_whose_tensors_have_moved_are_updated(cuda, monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16)), torch.randn(3, 8)
    result = torch.empty(3, 16)
    fast = compiled(model)
    with monkeypatch.context() as patch:  # As PyTorch's allocator gives the same memory again.
        patch.setattr(arrays, "partial", lambda *_, **__: lambda: result)
        fast(x)
    cuda.calls.clear()
    fast(x)
    assert_matches(fast(-x), model(-x))
    graph_calls = [call for call in cuda.calls if "Graph" in call]
    assert graph_calls == ["cuGraphLaunch", "cuGraphExecKernelNodeSetParams_v2", "cuGraphLaunch"]


def test_a_call_that_fails_before_its_launch_leaves_no_stale_argument(monkeypatch):
    fast, first, second = compiled(torch.sin), torch.randn(8), torch.randn(8)
    fast(first)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(CudaLauncher, "at", None)
        fast(second)
    assert_matches(fast(second), second.sin())


def test_a_replay_reads_the_tensors_of_the_captured_call(cuda):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4))

    def function(x):
        return model(x), torch.arange(100)

    fast, x = compiled(function), torch.randn(6, 8)
    fast(x)
    with cuda.capture() as graph:
        results = fast(x)
    other = fast(-x)
    assert_matches(other, function(-x))
    x.mul_(2)
    model[0].weight.data.add_(1)
    graph.replay()
    assert_matches(results, function(x))


def test_a_changed_input_is_overwritten_by_calls_and_by_replays(cuda):
    fast, x = compiled(lambda x: x.mul_(2)), torch.randn(1 << 15)
    wanted = x * 16
    for _ in range(2):
        fast(x)
    with cuda.capture() as graph:
        fast(x)
    graph.replay()
    graph.replay()
    assert_matches(x, wanted)


def test_a_captured_graph_holds_the_constants_and_no_temporaries_of_other_calls(cuda):
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3)), torch.randn(1, 4, 8, 8)
    launcher, before = open_device().launcher(), cuda.free_bytes
    fast = compiled(model, freeze=True)
    fast(x)
    with cuda.capture() as graph:
        result = fast(x)
    warm = cuda.free_bytes
    del fast
    torch.compiler.reset()
    gc.collect()
    assert warm < cuda.free_bytes < before
    graph.replay()
    assert_matches(result, model(x))
    graph.destroy()
    launcher.allocate(1)  # Any release looks for graphs that are gone.
    assert cuda.free_bytes == before


def test_many_shapes_can_be_captured_after_all_have_been_called(cuda):
    fast, inputs = (
        torch.compile(torch.sin, backend="dynfuse", dynamic=True),
        [torch.randn(n) for n in range(2, 8)],
    )
    for x in inputs:
        fast(x)
    with cuda.capture() as graph:
        results = list(map(fast, inputs))
    graph.replay()
    assert_matches(results, list(map(torch.sin, inputs)))


def test_the_capture_of_a_first_call_is_refused_by_name(cuda):
    fast = torch.compile(torch.sin, backend="dynfuse", dynamic=True)
    for x in torch.randn(8), torch.randn(9):
        with cuda.capture(), pytest.raises(dynfuse.SpecError, match="make a call with the same shapes"):
            fast(x)
        assert_matches(fast(x), x.sin())


def test_the_capture_of_another_launchers_call_is_refused_by_name(cuda, monkeypatch):
    monkeypatch.setenv("DYNFUSE_LAUNCHER", "opencl")
    monkeypatch.setattr(dlpack.DLPackArray, "_is_on_gpu", False)
    fast, x = compiled(torch.sin), torch.randn(8)
    assert_matches(fast(x), x.sin())
    with cuda.capture(), pytest.raises(dynfuse.SpecError, match="only if the cuda launcher runs it"):
        fast(x)


def test_no_kernel_starts_before_its_weights_are_packed(cuda):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)).eval()
    assert_matches(compiled(model)(x := torch.randn(1, 4, 8, 8)), model(x))
    packing, first, second = cuda.last_graph.launches
    assert (cuda.last_graph.edges, cuda.last_graph.overlapping) == (
        [(packing, first), (first, second)],
        [(first, second)],
    )


def test_an_index_out_of_range_fails_an_assertion_on_the_device():
    fast = compiled(nn.Embedding(5, 8))
    for _ in range(2):
        fast(torch.tensor([1, 4]))
    with pytest.raises(IndexError, match=r"^index out of range in self$"):
        fast(torch.tensor([1, 5]))


def test_the_gpu_is_the_one_that_holds_the_tensors(monkeypatch):
    monkeypatch.delenv("DYNFUSE_DEVICE")
    assert open_cuda_device(1).info.uuid == open_device("cpu").info.uuid
    with pytest.raises(dynfuse.DeviceError, match="OpenCL does not list the GPU cuda:0"):
        open_cuda_device(0)
