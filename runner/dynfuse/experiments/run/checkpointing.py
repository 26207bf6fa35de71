"""Saves checkpoints while a run takes its steps or answers its prompts, and lets a run go on from one."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Literal, Protocol

from dynfuse.experiments.generation import Runnable
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.store.checkpoints import Checkpoint, RunSoFar
from dynfuse.experiments.store.completions import as_saved, from_saved
from dynfuse.experiments.store.locks import environment_differences, make_lock
from dynfuse.ir.dtypes import Array
from dynfuse.models.completions import Completion
from dynfuse.pipeline import StepCounter, Stepper, read_target
from dynfuse.pipeline.stepper import Watcher
from dynfuse.plan.model import Choice, Origin, Plan
from dynfuse.runtime import Device
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Lock

#: The intervals double from the first to the last, which leaves room for a save within each minute.
_LEAST_SECONDS, _MOST_SECONDS = 1, 45
#: Up to that limit, a run works so many times as long as a save takes.
_WORK_PER_SAVE = 50
#: A guess for the first save, which also hashes the inputs.
_BYTES_PER_SECOND = 500e6
#: `timeout` and other wrappers pass one signal on twice, which must not count as impatience.
_ECHO_SECONDS = 1


class Keeper(Protocol):
    """Where a run's checkpoints go."""

    #: The checkpoint to go on from, and then the one that was last given to `write`.
    latest: Checkpoint | None

    def write(self, checkpoint: Checkpoint) -> None: ...


def as_checkpointed(options: RunOptions, keeper: Keeper | None, device: Device) -> RunOptions:
    """With the target and the tilings of the steps that were taken, whatever has been tuned since."""
    if not (keeper and keeper.latest and (lock := keeper.latest.run.lock).device == device.name):
        return options
    tuning = {key: Choice(each, Origin.LOCK) for key, each in lock.kernels.items()}
    return replace(options, target=options.target or read_target(lock.target), tuning=tuning)


class _Saver:
    _unit: Literal["step", "completion"]

    def __init__(self, keeper: Keeper, spec: Runnable, plans: Sequence[Plan], device: Device) -> None:
        self._keeper, self._spec, self._plans, self._device = keeper, spec, plans, device
        earlier = keeper.latest and keeper.latest.run
        self.resumed_after = earlier.steps if earlier else None
        self.warnings = self._differences(earlier) if earlier else []
        #: Of the steps in every process so far. Saving doesn't count.
        self.seconds = earlier.seconds if earlier else 0.0

    @property
    def latest(self) -> dict[str, Array] | None:
        return self._keeper.latest.arrays if self._keeper.latest else None

    def _write(self, count: int, arrays: dict[str, Array]) -> None:
        run = RunSoFar(
            steps=count, seconds=self.seconds, lock=self._lock, warnings=self.warnings, unit=self._unit
        )
        self._keeper.write(Checkpoint(run, arrays))

    @cached_property
    def _lock(self) -> Lock:
        return make_lock(self._spec, self._plans, self._device)

    def _differences(self, run: RunSoFar) -> list[str]:
        changes = environment_differences(run.lock, self._lock, "checkpoint")
        if not changes and run.lock.kernels != self._lock.kernels:
            changes = ["the kernels' configurations differ from the checkpoint's"]
        caution = f"after {self._unit} {run.steps:,} the bits may not be those of an unbroken run"
        return [*run.warnings, *(f"{caution}, since {change}" for change in changes)]


class Checkpointer(_Saver):
    _unit = "step"
    _spec: Spec

    def take_steps(self, stepper: Stepper, watcher: Watcher) -> tuple[StepCounter, float]:
        """Those that are left, for a stepper that has just started. Also gives the seconds of all steps."""
        spec = self._spec
        if saved := self.latest:
            stepper.restore(saved)
            # So a text is printed from its beginning.
            records = {name: stepper.result(name) for name in spec.recorded}
            watcher(StepCounter.restored(spec.steps.count, saved), records)
        input_bytes = sum((each.whole or each.tensor).nbytes for each in spec.inputs.values())
        interval = _interval(0, input_bytes / _BYTES_PER_SECOND)
        began = since = time.perf_counter()

        def watch(counter: StepCounter, records: dict[str, Array]) -> None:
            nonlocal since, interval
            watcher(counter, records)
            now, stops = time.perf_counter(), is_signalled()
            if stops or (now - since >= interval and not counter.is_over):
                self.seconds += now - since
                self._save(stepper)
                since = time.perf_counter()
                interval = _interval(now - began, since - now)
            if stops:
                raise KeyboardInterrupt

        with _signals_deferred() as is_signalled:
            counter = stepper.finish(watch) if saved else stepper.run(spec.steps.count, watch)
        self.seconds += time.perf_counter() - since
        return counter, self.seconds

    def save_end(self, stepper: Stepper) -> None:
        """Timing and checking may yet take long. A run that was too short for a checkpoint needs none."""
        if (latest := self._keeper.latest) and latest.run.steps < stepper.taken:
            self._save(stepper)

    def _save(self, stepper: Stepper) -> None:
        self._write(stepper.taken, stepper.saved())


class CompletionSaver(_Saver):
    _unit = "completion"

    def restored(self) -> dict[int, Completion]:
        """By their prompts' places."""
        return from_saved(saved) if (saved := self.latest) else {}

    @contextmanager
    def saving(self, finished: Mapping[int, Completion]) -> Iterator[Callable[[], None]]:
        """Gives a function to call often, while `finished` grows. However the block ends, all are saved."""
        self._lock  # noqa: B018  It hashes the model, which is no part of the run's time.
        count, earlier = len(finished), self.seconds
        began = due = time.perf_counter()

        def save() -> None:
            nonlocal count, due
            if len(finished) > count:
                now = time.perf_counter()
                self.seconds = earlier + now - began
                self._write(len(finished), as_saved(finished))
                count, spent = len(finished), time.perf_counter() - now
                due = now + min(_WORK_PER_SAVE * spent, _MOST_SECONDS)

        # What is finished is on the host, so a signal need not wait for the device.
        with _signals_deferred(waits=False):
            try:
                yield lambda: save() if time.perf_counter() >= due else None
            finally:
                save()


def _interval(elapsed: float, save_seconds: float) -> float:
    return min(max(_LEAST_SECONDS, elapsed, _WORK_PER_SAVE * save_seconds), _MOST_SECONDS)


@contextmanager
def _signals_deferred(waits: bool = True) -> Iterator[Callable[[], bool]]:
    """Ctrl-C or SIGTERM waits for the end of a burst of steps, when the states are whole. A second won't.

    Unless it `waits`, the first interrupts at once, and only its echoes are ignored.
    """
    times: list[float] = []

    def note(*_: object) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > _ECHO_SECONDS or not (waits or times[1:]):
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    stack.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: bool(times)
    if times:
        raise KeyboardInterrupt
