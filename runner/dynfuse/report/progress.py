"""Progress bars, on standard error and only in a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress

from dynfuse.report.text import make_console, printable


class Bars:
    """One bar for the runs, if there are several, and one for the step within a run."""

    def __init__(self, display: progress.Progress, runs: int) -> None:
        self._display = display
        self._runs = display.add_task("Runs", total=runs, visible=runs > 1)
        self._step: progress.TaskID | None = None
        self._label = ""

    def step(self, label: str, done: int, total: int) -> None:
        """A `total` of 0 is a step of unknown length."""
        if self._step is None or label != self._label:
            if self._step is not None:
                self._display.remove_task(self._step)
            self._step, self._label = self._display.add_task(printable(label), total=total or None), label
        self._display.update(self._step, completed=done, total=total or None)

    def finish_run(self) -> None:
        self._display.advance(self._runs)

    def hide(self) -> None:
        self._display.stop()

    def show(self) -> None:
        self._display.start()


@contextmanager
def progress_bars(runs: int) -> Iterator[Bars]:
    console = make_console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn("{task.completed:.0f}/{task.total:.0f}"),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        # Each redraw takes the interpreter from a run that may be being timed.
        refresh_per_second=4,
    ) as display:
        yield Bars(display, runs)
