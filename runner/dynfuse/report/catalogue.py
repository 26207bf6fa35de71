"""A report's kernels, tensors and operators, for a page to look up by name."""

from collections import defaultdict

from dynfuse.experiments.records import STORED_BECAUSE, KernelRecord, Report
from dynfuse.report.labels import short_labels
from dynfuse.report.text import operator_kinds


class Catalogue:
    def __init__(self, report: Report) -> None:
        self._report = report
        self.positions = {kernel.name: position for position, kernel in enumerate(report.kernels)}
        self.buffers = {buffer.name: buffer for buffer in report.buffers}
        self.operators = {operator.name: operator for operator in report.operators}
        self.kinds = operator_kinds(report)
        self.labels = short_labels([*self.positions, *self.buffers])
        self._readers: dict[str, list[KernelRecord]] = defaultdict(list)
        self._writers: dict[str, list[KernelRecord]] = defaultdict(list)
        for kernel in report.kernels:
            for name in kernel.reads:
                self._readers[name].append(kernel)
            for name in kernel.writes:
                self._writers[name].append(kernel)

    def writers(self, tensor: str, reader: KernelRecord) -> list[KernelRecord]:
        """Those that run before the reader, the nearest first."""
        position = self.positions[reader.name]
        return [each for each in reversed(self._writers[tensor]) if self.positions[each.name] < position]

    def readers(self, tensor: str, writer: KernelRecord) -> list[KernelRecord]:
        position = self.positions[writer.name]
        return [each for each in self._readers[tensor] if self.positions[each.name] > position]

    def reason(self, tensor: str, reader: KernelRecord) -> str | None:
        """Why the reader takes the tensor from memory, if another kernel wrote it."""
        sentences = (each for each in self.buffers[tensor].boundaries if each in reader.boundaries)
        return next((each.rpartition(STORED_BECAUSE)[2] for each in sentences), None)

    def operator_edges(self) -> list[list[tuple[int, int]]]:
        """For each kernel, which of its operators feeds which, by their positions in it."""
        edges = []
        for kernel in self._report.kernels:
            operators = list(enumerate(self.operators[name] for name in kernel.operators))
            writers = {name: position for position, each in operators for name in each.outputs}
            edges.append(
                [(writers[name], at) for at, each in operators for name in each.inputs if name in writers]
            )
        return edges

    def search_terms(self) -> list[list[list[str]]]:
        """For each kernel: its name and those of what it computes, and then what else it is found by."""
        terms = []
        for kernel in self._report.kernels:
            operators = [self.operators[name] for name in kernel.operators]
            own = [
                kernel.name,
                *kernel.writes,
                *(name for each in operators for name in (each.name, *each.outputs)),
            ]
            others = [
                kernel.schedule,
                *kernel.reads,
                *(name for each in operators for name in (each.op, *each.inputs)),
            ]
            terms.append([list(dict.fromkeys(own)), list(dict.fromkeys(others))])
        return terms

    @property
    def at_fault(self) -> KernelRecord | None:
        """The first mismatch, unless that is in a first step with a plan of its own."""
        report, found = self._report, self._report.departure
        if not (found and found.kernel) or (report.first_step and found.step == 1):
            return None
        return report.kernels[self.positions[found.kernel]]
