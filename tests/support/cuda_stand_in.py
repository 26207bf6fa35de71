"""A stand-in for NVIDIA's driver library. It records each call, and runs the kernels on the CPU's OpenCL.

Its device memory is host memory, and its PTX is a kernel's source under a line that says so.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import re
import threading
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from dynfuse.runtime import Device, DeviceInfo, open_device
from dynfuse.runtime.compilation.programs import Programs
from dynfuse.runtime.cuda import api, driver
from dynfuse.runtime.devices import selection
from dynfuse.runtime.dlpack import DeviceType, DLPackArray
from dynfuse.runtime.opencl.compiler import OpenClCompiler

PTX = b".target sm_90\n.address_size 64\n.entry run() {\n}\n"
PRIMARY_CONTEXT = 0x7F00_0000_1000
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtx", "cuGetError")
_UPLOAD_STREAM = 77
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_CONTEXT, _WOULD_BREAK_A_CAPTURE = 1, 2, 201, 906
_MAX_DYNAMIC_SHARED_BYTES, _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 8, 97
_SCALAR_BYTES = {"int": 4, "uint": 4, "float": 4, "long": 8, "ulong": 8, "double": 8}


def _plain(declared, argument):
    """As the C function would see it: a number, or the object that a pointer points to."""
    declared.from_param(argument)  # It raises if ctypes would.
    is_number = isinstance(argument, declared) and declared in (api.Handle, ctypes.c_uint)
    return argument.value if is_number else argument


class StandIn:
    def __init__(self, device):
        self.calls = []
        #: Whatever has been created and not destroyed, by handle.
        self.alive = {}
        self.free_bytes = 1 << 30
        self.most_shared_bytes = 99 << 10
        #: The dynamic shared memory that each launch or graph node has asked for.
        self.shared_bytes = []
        self._shared_limits = {}
        #: Whether the user is capturing a graph, on a stream that waits for the default one.
        self.is_capturing = False
        self._captured = None
        self._queue = cl.CommandQueue(device.context)
        self._compiler = device.compiler
        self._uuid = device.info.uuid
        self._handles = itertools.count(1)
        self._parts = {}
        self._thread = threading.local()
        self._lock = threading.RLock()

    def __getattr__(self, name):
        function = getattr(type(self), name[2:].removesuffix("_v2"), None)
        if function is None:
            raise AttributeError(name)

        def call(*arguments):
            with self._lock:
                self.calls.append(name)
                if not (name.startswith(_NEED_NO_CONTEXT) or self.contexts[-1:] == [PRIMARY_CONTEXT]):
                    return _INVALID_CONTEXT
                return (
                    function(self, *itertools.starmap(_plain, zip(call.argtypes, arguments, strict=True)))
                    or 0
                )

        return call

    @property
    def contexts(self):
        """This thread's stack of them."""
        return vars(self._thread).setdefault("contexts", [])

    def array(self, values, offset=0):
        """Another library's array, this many elements into an aligned allocation of its own."""
        memory = self._aligned((values.size + offset) * values.itemsize).view(values.dtype)
        host = memory[offset:].reshape(values.shape)
        host[...] = values
        return ForeignArray(host)

    @contextlib.contextmanager
    def capture(self):
        """As the user's library would, on any stream but the default."""
        self._captured, self.is_capturing = CapturedGraph(next(self._handles)), True
        try:
            yield self._captured
        finally:
            self._captured, self.is_capturing = None, False

    def _enqueue(self, stream, work, *arguments):
        assert bool(stream) == self.is_capturing, "work has missed the capture, or is on an unknown stream"
        if stream:
            self._captured.work.append(functools.partial(work, *arguments))
        else:
            work(*arguments)

    def _aligned(self, nbytes):
        memory = np.zeros(nbytes + 256, np.uint8)
        return memory[-memory.ctypes.data % 256 :][:nbytes]

    def _new(self, result, value, table=None):
        result.value = next(self._handles)
        (self.alive if table is None else table)[result.value] = value

    def _destroy(self, handle):
        del self.alive[handle]

    def _nothing(self, *_):
        pass

    def _launch_of(self, params):
        kernel = self._parts[params.function]
        assert params.dynamic_shared_bytes <= self._shared_limits.get(params.function, 48 << 10)
        self.shared_bytes.append(params.dynamic_shared_bytes)
        addresses = [
            ctypes.c_size_t.from_address(params.arguments[at]).value for at in range(kernel.num_args)
        ]
        return kernel, params.grid[0], params.block[0], addresses

    def _run(self, kernel, groups, threads, addresses):
        # A kernel's arguments have no sizes, so each is a window on memory that only the kernel reads.
        kinds = re.findall(r"^  const (\w+) size\d+", kernel.program.source, re.MULTILINE)
        addresses, words = addresses[: len(addresses) - len(kinds)], addresses[len(addresses) - len(kinds) :]
        scalars = [
            word.to_bytes(8, "little")[: _SCALAR_BYTES[kind]] for word, kind in zip(words, kinds, strict=True)
        ]
        hosts = [
            np.ctypeslib.as_array((ctypes.c_uint8 * self._size_at(at)).from_address(at)) for at in addresses
        ]
        buffers = [cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host) for host in hosts]
        kernel.set_args(*buffers, *scalars)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * threads,), (threads,))
        for host, buffer in zip(hosts, buffers, strict=True):
            cl.enqueue_copy(self._queue, host, buffer)

    def _size_at(self, address):
        assert address % 32 == 0, "a kernel's argument is not aligned"
        for start, memory in self.alive.items():
            if isinstance(memory, np.ndarray) and start <= address < start + memory.size:
                return start + memory.size - address
        return ForeignArray.sizes[address]

    Init = ThreadExchangeStreamCaptureMode = _nothing
    ModuleUnload = GraphDestroy = GraphExecDestroy = EventDestroy = _destroy

    def StreamSynchronize(self, _stream):
        assert not self.is_capturing, "a wait has ended the user's capture"

    def StreamIsCapturing(self, _stream, _status):
        return _WOULD_BREAK_A_CAPTURE * self.is_capturing

    def StreamGetCaptureInfo(self, _stream, status, number, graph, *_):
        status.value, number.value, graph.value = 1, self._captured.handle, self._captured.handle

    def UserObjectCreate(self, handle, argument, destructor, _count, _flags):
        self._new(
            handle,
            functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor), argument),
            self._parts,
        )

    def GraphRetainUserObject(self, _graph, handle, _count, _flags):
        self._captured.destructors.append(self._parts[handle])

    def GetErrorName(self, status, name):
        name.value = b"CUDA_ERROR_%d" % status

    def DriverGetVersion(self, version):
        version.value = 13000

    def DeviceGetCount(self, count):
        count.value = 2

    def DeviceGet(self, device, ordinal):
        device.value = ordinal

    def DeviceGetAttribute(self, value, attribute, _device):
        assert attribute == _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        value.value = self.most_shared_bytes

    def DevicePrimaryCtxRetain(self, context, _device):
        context.value = PRIMARY_CONTEXT

    def DeviceGetUuid(self, uuid, device):
        uuid.raw = self._uuid if device == 1 else b"another card"

    def CtxGetCurrent(self, context):
        context.value = self.contexts[-1] if self.contexts else 0

    def CtxPushCurrent(self, context):
        self.contexts.append(context)

    def CtxPopCurrent(self, _context):
        self.contexts.pop()

    def MemAlloc(self, address, nbytes):
        assert not self.is_capturing, "an allocation has ended the user's capture"
        if nbytes > self.free_bytes:
            return _OUT_OF_MEMORY
        memory = self._aligned(nbytes)
        address.value, self.alive[memory.ctypes.data] = memory.ctypes.data, memory
        self.free_bytes -= nbytes

    def MemFree(self, address):
        self.free_bytes += self.alive.pop(address).size

    def MemcpyHtoD(self, destination, source, nbytes, stream=0):
        self._enqueue(stream, ctypes.memmove, destination, source, nbytes)

    MemcpyDtoH = MemcpyDtoDAsync = MemcpyHtoD

    def StreamCreate(self, handle, _flags):
        handle.value = _UPLOAD_STREAM

    def MemcpyHtoDAsync(self, destination, source, nbytes, stream):
        assert stream == _UPLOAD_STREAM
        ctypes.memmove(destination, source, nbytes)

    def MemsetD8Async(self, address, byte, nbytes, stream):
        self._enqueue(stream, ctypes.memset, address, byte, nbytes)

    def ModuleLoadData(self, module, ptx):
        head, _, source = ptx.decode().partition("\n}\n")
        assert head.rstrip().endswith("\ngriddepcontrol.wait;")
        self._new(module, self._compiler._from_source(source))

    def ModuleGetFunction(self, function, module, entry):
        self._new(function, cl.Kernel(self.alive[module], entry.decode()), self._parts)

    def FuncSetAttribute(self, function, attribute, value):
        if attribute == _MAX_DYNAMIC_SHARED_BYTES:
            if value > self.most_shared_bytes:
                return _INVALID_VALUE
            self._shared_limits[function] = value

    def LaunchKernel(self, function, groups, _y, _z, threads, *rest):
        *_, shared_bytes, stream, arguments, _ = rest
        params = api.KernelNodeParams(function, (groups, 1, 1), (threads, 1, 1), shared_bytes, arguments)
        self._enqueue(stream, self._run, *self._launch_of(params))

    def EventCreate(self, event, _flags):
        self._new(event, "event")

    def EventElapsedTime(self, milliseconds, _start, _end):
        milliseconds.value = 0.002

    def GraphCreate(self, graph, _flags):
        self._new(graph, SimpleNamespace(launches={}, edges=[], overlapping=[], ports=[]))

    def GraphAddKernelNode(self, node, graph, _none, _zero, params):
        self._new(node, self._launch_of(params), self.alive[graph].launches)

    def GraphAddEventRecordNode(self, node, graph, *_):
        self._new(node, None, self.alive[graph].launches)

    def GraphAddDependencies(self, graph, earlier, later, kind, _count=None):
        self.alive[graph].edges.append((earlier.value, later.value))
        if isinstance(kind, bytes):
            self.alive[graph].overlapping.append((earlier.value, later.value))
            self.alive[graph].ports.append(kind[0])

    def GraphInstantiateWithFlags(self, executable, graph, _flags):
        self.last_graph = self.alive[graph]
        self._new(executable, self.last_graph)

    def GraphExecKernelNodeSetParams(self, executable, node, params):
        self.alive[executable].launches[node] = self._launch_of(params)

    def GraphLaunch(self, executable, _stream):
        """Always the latest node that is ready, so that a missing edge changes the result."""
        graph = self.alive[executable]
        pending = dict(graph.launches)
        while pending:
            waiting = {later for earlier, later in graph.edges if earlier in pending}
            if launch := pending.pop(max(pending.keys() - waiting)):
                self._run(*launch)


class CapturedGraph:
    def __init__(self, handle):
        self.handle, self.work, self.destructors = handle, [], []

    def replay(self):
        for work in self.work:
            work()

    def destroy(self):
        for destructor in self.destructors:
            destructor()


class ForeignArray:
    """On the stand-in's GPU, with nothing but DLPack's two methods. `host` is its memory."""

    sizes = {}  # noqa: RUF012 - of every such array, by address

    def __init__(self, host):
        self.host, self.streams = host, []
        self.sizes[host.ctypes.data] = host.nbytes

    def __dlpack_device__(self):
        return DeviceType.CUDA, 1

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        host = self.host
        place, is_read_only = (DeviceType.CUDA, 1), not host.flags.writeable
        array = DLPackArray(
            host.ctypes.data, host.shape, host.dtype, place, host, host.strides, None, is_read_only
        )
        return array.__dlpack__(max_version=max_version)


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """The CPU's OpenCL device as an NVIDIA GPU that has no tensor cores, but does overlap launches."""
    library = StandIn(open_device("cpu"))
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DYNFUSE_DEVICE", "cpu")
    monkeypatch.delenv("DYNFUSE_LAUNCHER", raising=False)
    monkeypatch.setattr(api, "cuda_library", lambda: library)
    monkeypatch.setattr(driver, "cuda_function", functools.cache(api.cuda_function.__wrapped__))
    monkeypatch.setattr(OpenClCompiler, "ptx", lambda _, source: PTX + source.encode())
    monkeypatch.setattr(Programs, "_worker_count", lambda *_: 0)
    monkeypatch.setattr(DeviceInfo, "compute_capability", (9, 0))
    monkeypatch.setattr(Device, "_offered", ())
    monkeypatch.setattr(selection, "_opened", {})
    yield library
    assert not library.contexts
    selection._opened.clear()
    gc.collect()
    driver.open_driver.cache_clear()
