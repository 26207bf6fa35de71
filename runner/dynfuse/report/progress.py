"""Progress bars, on standard error and only in a terminal."""

from collections.abc import Iterable, Mapping

from rich import progress
from rich.console import RenderableType
from rich.text import Text

from dynfuse.experiments.records import Metric
from dynfuse.report.terminal import metric_table
from dynfuse.report.text import make_console, printable


class _TimeLeft(progress.TimeRemainingColumn):
    def render(self, task: progress.Task) -> Text:
        return Text.assemble("and ", super().render(task), " left") if task.time_remaining else Text()


class Bars(progress.Progress):
    """One bar for the runs, if there are several, one for the step within a run, and that run's metrics."""

    def __init__(self, runs: int) -> None:
        console = make_console(stderr=True)
        self._metrics: Mapping[str, Metric] = {}
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn("{task.completed:.0f}/{task.total:.0f}"),
            progress.TimeElapsedColumn(),
            _TimeLeft(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
            # Each redraw takes the interpreter from a run that may be being timed.
            refresh_per_second=4,
        )
        self._runs = self.add_task("Runs", total=runs, visible=runs > 1)
        self._step: progress.TaskID | None = None
        self._label = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self._metrics:
            yield metric_table(self._metrics, {})

    def step(self, label: str, done: int, total: int) -> None:
        """A `total` of 0 is a step of unknown length."""
        if self._step is None or label != self._label:
            if self._step is not None:
                self.remove_task(self._step)
            self._step, self._label = self.add_task(printable(label), total=total or None), label
        self.update(self._step, completed=done, total=total or None)

    def show_metrics(self, metrics: Mapping[str, Metric], epoch: int, epochs: int) -> None:
        """Of the steps whose bar is showing. A run without batches has no `epochs`."""
        self._metrics = metrics
        if epochs and self._step is not None:
            self.update(self._step, description=f"Epoch {epoch:,} of {epochs:,}")

    def finish_run(self) -> None:
        self._metrics = {}
        self.advance(self._runs)
