"""A list of launches as one CUDA graph, in which each kernel waits only for those that it must."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from ctypes import c_uint
from dataclasses import dataclass

from dynfuse.kernels.code import Launch
from dynfuse.runtime.cuda.api import DevicePointer, Handle, KernelNodeParams
from dynfuse.runtime.cuda.compiler import Module
from dynfuse.runtime.cuda.driver import STREAM, Driver
from dynfuse.runtime.launcher import Buffer, LaunchList

#: A CUgraphEdgeData for programmatic dependent launch: a kernel is set up while the one before it drains, and
#: its first instruction, `griddepcontrol.wait`, waits for that one's results.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
#: The same, but the later kernel may start as soon as all the work-groups of the earlier one have.
_LAUNCH_ORDER_EDGE = bytes([2, 0, 1, 0, 0, 0, 0, 0])


@dataclass(frozen=True, eq=False)
class _Entry:
    name: str
    #: Kept loaded.
    module: Module
    params: KernelNodeParams
    #: What `params.arguments` points to.
    addresses: "ctypes.Array[DevicePointer]"
    #: By itself, with no graph.
    launch: Callable[[], None]
    #: Its work-groups, as `launch` passes them.
    groups: c_uint
    predecessors: list["_Entry"]
    ends_first: bool


class _Graph:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._handle = driver.create("cuGraphCreate", 0)
        driver.release_with(self, "cuGraphDestroy", self._handle)
        self._executable = 0
        self.nodes: dict[object, int] = {}

    def add_kernel(self, entry: _Entry, after: Sequence[object]) -> None:
        arguments = self._handle, None, 0, entry.params
        self.nodes[entry] = self._driver.create(
            "cuGraphAddKernelNode_v2", *arguments, action=_launching(entry.name)
        )
        self._order(after, entry)

    def add_event(self, after: Sequence[object]) -> int:
        event = self._driver.create("cuEventCreate", 0)
        self._driver.release_with(self, "cuEventDestroy_v2", event)
        self.nodes[event] = self._driver.create("cuGraphAddEventRecordNode", self._handle, None, 0, event)
        self._order(after, event)
        return event

    def _order(self, earlier: Sequence[object], later: object) -> None:
        for each in earlier:
            ends = Handle(self.nodes[each]), Handle(self.nodes[later])
            if edge := _overlapping_edge(each, later):
                self._driver.call("cuGraphAddDependencies_v2", self._handle, *ends, edge, 1)
            else:
                self._driver.call("cuGraphAddDependencies", self._handle, *ends, 1)

    def update(self, entry: _Entry) -> None:
        arguments = self._executable, self.nodes[entry], entry.params
        self._driver.call("cuGraphExecKernelNodeSetParams_v2", *arguments)

    def instantiate(self) -> Callable[[], None]:
        """Returns what launches it, for as long as this object lives."""
        self._executable = self._driver.create(
            "cuGraphInstantiateWithFlags", self._handle, 0, action="make a graph"
        )
        self._driver.release_with(self, "cuGraphExecDestroy", self._executable)
        return self._driver.prepared("cuGraphLaunch", self._executable, STREAM, action="launch its kernels")


class CudaLaunchList(LaunchList):
    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver, self._stream = driver, stream
        self._entries: list[_Entry] = []
        self._by_name: defaultdict[str, list[_Entry]] = defaultdict(list)
        self._graph: _Graph | None = None
        #: What enqueues them all: the launch of that graph, or else one for each kernel.
        self._calls: list[Callable[[], None]] = []
        #: The launches whose arguments the graph has yet to be told.
        self._changed: set[_Entry] = set()
        #: By address: the last launch to write there, and those that have read it since.
        self._writers: dict[int, _Entry] = {}
        self._readers: defaultdict[int, list[_Entry]] = defaultdict(list)
        #: For each launch, a bit for itself and for every one that it waits for, directly or not.
        self._ancestry: dict[_Entry, int] = {}

    def add(
        self,
        name: str,
        program: Module,
        launches: Sequence[Launch],
        arguments: Sequence[Buffer],
        written: Collection[int],
        ends_first: bool = False,
        sizes: Sequence[bytes] = (),
    ) -> None:
        taken = [buffer.address for buffer in arguments]
        words = taken + _words(sizes)
        changed = {taken[position] for position in written}
        for launch in filter(lambda launch: launch.groups, launches):
            addresses = (DevicePointer * len(words))(*words)
            pointers = (ctypes.c_void_p * len(words))(
                *(ctypes.addressof(addresses) + 8 * at for at in range(len(words)))
            )
            grid, block = (launch.groups, 1, 1), (launch.group_size, 1, 1)
            shared_bytes = program.dynamic_shared_bytes(launch.entry)
            params = KernelNodeParams(program.function(launch.entry), grid, block, shared_bytes, pointers)
            hazards = [self._writers[address] for address in taken if address in self._writers]
            hazards += (reader for address in changed for reader in self._readers.pop(address, ()))
            call = self._driver.prepared(
                "cuLaunchKernel",
                Handle(params.function),
                groups := c_uint(launch.groups),
                *map(c_uint, (1, 1, *block, shared_bytes)),
                Handle(self._stream),
                pointers,
                None,
                action=_launching(name),
            )
            entry = _Entry(name, program, params, addresses, call, groups, [], ends_first)
            self._follow(entry, hazards)
            for address in set(taken) - changed:
                self._readers[address].append(entry)
            self._writers.update(dict.fromkeys(changed, entry))
            self._entries.append(entry)
            self._by_name[name].append(entry)

    def _follow(self, entry: _Entry, hazards: list[_Entry]) -> None:
        """With no edge that another implies, so that a chain of kernels is a chain in the graph too."""
        ancestry = 1 << len(self._entries)
        for earlier in sorted(hazards, key=self._ancestry.__getitem__, reverse=True):
            if self._ancestry[earlier] & ~ancestry:
                entry.predecessors.append(earlier)
                ancestry |= self._ancestry[earlier]
        self._ancestry[entry] = ancestry

    def resize(self, name: str, launches: Sequence[Launch], first: int, sizes: Sequence[bytes]) -> None:
        for entry, launch in zip(self._by_name[name], (x for x in launches if x.groups), strict=True):
            entry.params.grid[0] = entry.groups.value = launch.groups
            entry.addresses[first:] = [*_words(sizes)]
            if self._graph:
                self._changed.add(entry)

    def set_argument(self, name: str, position: int, buffer: Buffer) -> None:
        for entry in self._by_name[name]:
            if entry.addresses[position] != buffer.address:
                entry.addresses[position] = buffer.address
                if self._graph:
                    self._changed.add(entry)

    def enqueue(self, name: str | None = None) -> None:
        if name is not None:
            for entry in self._by_name[name]:
                entry.launch()
            return
        if self._graph and self._changed:
            for entry in self._changed:
                self._graph.update(entry)
            self._changed.clear()
        self._calls = self._calls or self._recorded()
        for call in self._calls:
            call()

    def _recorded(self) -> list[Callable[[], None]]:
        entries = self._entries
        # A graph costs the host less than a launch and the device more, so a lone long kernel goes without.
        is_worth_a_graph = len(entries) > 1 or (entries and entries[0].module.awaits_predecessors)
        # The caller's capture can't take the launch of a graph.
        if not is_worth_a_graph or self._stream != STREAM:
            return [entry.launch for entry in entries]
        graph = _Graph(self._driver)
        for entry in entries:
            graph.add_kernel(entry, entry.predecessors)
        launch, self._graph = graph.instantiate(), graph
        return [launch]

    def profile(self, passes: int) -> dict[str, list[float]]:
        """One kernel at a time, between events in a graph of their own, so the host's pace doesn't count."""
        graph = _Graph(self._driver)
        events = [graph.add_event([])]
        for entry in self._entries:
            graph.add_kernel(entry, events[-1:])
            events.append(graph.add_event([entry]))
        launch = graph.instantiate()
        times, milliseconds = {name: [0.0] * passes for name in self._by_name}, ctypes.c_float()
        for turn in range(passes):
            launch()
            self._driver.wait()
            for entry, start, end in zip(self._entries, events, events[1:], strict=False):
                self._driver.call("cuEventElapsedTime", milliseconds, start, end)
                times[entry.name][turn] += 1000 * milliseconds.value
        return times


def _words(scalars: Sequence[bytes]) -> list[int]:
    """Each scalar lies at the start of a word, which is as wide as an address."""
    return [int.from_bytes(each, "little") for each in scalars]


def _overlapping_edge(earlier: object, later: object) -> bytes | None:
    """A skinny product fetches its weights during the norm before it, though that one never says when."""
    if not (isinstance(earlier, _Entry) and isinstance(later, _Entry)):
        return None
    if earlier.ends_first or not later.module.awaits_predecessors:
        return None
    is_held_back = later.module.starts_successors and not earlier.module.starts_successors
    return _LAUNCH_ORDER_EDGE if is_held_back else _PROGRAMMATIC_EDGE


def _launching(kernel: str) -> str:
    return f"launch kernel '{kernel}'"
