"""Spreads jobs over a Ray cluster. Files travel through Ray, so its machines need share no disk."""

import asyncio
import logging
import os
import pickle
import tempfile
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import Empty
from typing import Any

from dynfuse.errors import DeviceError, DynfuseError, SpecError
from dynfuse.experiments.generation import Generation, Runnable, resolve_generation
from dynfuse.experiments.jobs import Job, RunOptions
from dynfuse.experiments.run.execution import Run, execute
from dynfuse.experiments.run.generating import generate
from dynfuse.experiments.run.kept_tensors import specs_to_run
from dynfuse.experiments.run.outcomes import Outcome, as_dynfuse_errors, outcome_of_error, outcome_of_runs
from dynfuse.experiments.run.uploads import Uploader, download
from dynfuse.experiments.store.checkpoints import Checkpoint, CheckpointFile, Checkpoints
from dynfuse.spec import Definition, read_document
from dynfuse.spec.language.sections import LANGUAGE_MODEL
from dynfuse.spec.yaml.writer import write_yaml

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray to the loopback interface on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
#: Even with the dashboard and usage statistics off, Ray's API server asks the cloud providers' metadata
#: addresses where it is running. Ray has no switch for that server, but logs an error and goes on without it
#: if its port can't be bound. That is not documented, so pyproject.toml pins Ray's version.
_WITHOUT_API_SERVER = {"include_dashboard": False, "dashboard_port": -1, "logging_level": logging.CRITICAL}
#: What hides the other GPUs from AMD's and Intel's OpenCL drivers. NVIDIA's reads the variable that Ray sets.
_GPU_MASKS = ("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
#: A run is given up once it has lost so many workers with no new checkpoint between them.
_MOST_LOSSES = 4
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class _Task:
    """One run, on however many workers it takes."""

    job: Job
    source: Mapping[str, Any]
    uploads: list[Any]
    checkpoint: CheckpointFile
    has_steps: bool
    options: RunOptions
    key: uuid.UUID = field(default_factory=uuid.uuid4)
    losses: int = 0
    reply: Run | DynfuseError | None = None


@dataclass
class _Courier:
    """Takes a worker's checkpoints to the machine that has the run's folder."""

    latest: Checkpoint | None
    queue: Any
    task: uuid.UUID

    def write(self, checkpoint: Checkpoint) -> None:
        self.latest = checkpoint
        # As bytes, the queue's process need not import dynfuse. A plain `put` may give away this task's CPU.
        asyncio.run(self.queue.put_async((self.task, pickle.dumps(checkpoint))))


def run_on_cluster(
    jobs: Mapping[Job, Checkpoints], options: RunOptions, address: str
) -> Generator[Outcome, None, None]:
    """Outcomes as they finish. Specs are resolved here, so that errors keep their places."""
    with _connected(address) as ray:
        cluster, waiting = _Cluster(ray, options), deque(jobs)
        started: dict[Job, tuple[list[Runnable], list[_Task]]] = {}
        while waiting or started:
            # Results wait in the cluster's memory until they are collected, so only so many are under way.
            if waiting and len(started) < 2 * cluster.workers:
                job = waiting.popleft()
                try:
                    with as_dynfuse_errors():
                        specs = specs_to_run(job)
                        if isinstance(specs[0], Generation):
                            specs[0].tokenized()  # So a prompt that is refused keeps its line.
                        started[job] = specs, cluster.submit(job, specs, jobs[job].open(specs))
                except DynfuseError as error:
                    yield outcome_of_error(job, error)
                continue
            specs, tasks = started[job := cluster.next_finished().job]
            if all(task.reply is not None for task in tasks):
                del started[job]
                errors = [task.reply for task in tasks if isinstance(task.reply, DynfuseError)]
                runs = [task.reply for task in tasks if isinstance(task.reply, Run)]
                yield outcome_of_error(job, errors[0]) if errors else outcome_of_runs(job, specs, runs)


class _Cluster:
    def __init__(self, ray: Any, options: RunOptions) -> None:
        self._ray, self._options = ray, options
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if (options.device or "").lower() != "cpu" else 0
        self.workers = max(gpus or int(resources.get("CPU", 0)), 1)
        # A driver lists its GPUs once in a process, so a task with a GPU gets a process of its own.
        own_gpu = {"num_gpus": 1, "max_calls": 1} if gpus else {}
        # Ray's own retries would start from the first step again.
        self._function = ray.remote(num_cpus=1, max_retries=0, **own_gpu)(_run_remotely)
        self._uploader = Uploader(ray)
        self._running: dict[Any, _Task] = {}
        self._queue: Any = None

    def submit(self, job: Job, specs: Sequence[Runnable], files: Sequence[CheckpointFile]) -> list[_Task]:
        tasks = [
            _Task(job, *self._uploader.upload(spec), file, spec.has_steps, self._options.for_run(spec))
            for spec, file in zip(specs, files, strict=True)
        ]
        for task in tasks:
            self._start(task)
        return tasks

    def next_finished(self) -> _Task:
        """A task whose worker is lost goes on from its latest checkpoint, on another."""
        while True:
            finished, _ = self._ray.wait(list(self._running), timeout=_POLL_SECONDS)
            self._save_checkpoints()
            if not finished:
                continue
            task = self._running.pop(finished[0])
            try:
                task.reply = self._ray.get(finished[0])
            except self._ray.exceptions.RayTaskError as error:
                cause = f"the cluster failed to run it; is dynfuse installed on every node? {error}"
                task.reply = DeviceError(cause)
            except self._ray.exceptions.RayError as error:
                task.losses += 1
                if task.losses < _MOST_LOSSES:
                    self._start(task)
                    continue
                task.reply = DeviceError(f"the cluster lost its worker {task.losses} times in a row: {error}")
            return task

    def _start(self, task: _Task) -> None:
        if task.has_steps and self._queue is None:
            from ray.util.queue import Queue

            self._queue = Queue(actor_options={"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1})
        courier = _Courier(task.checkpoint.latest, self._queue, task.key) if task.has_steps else None
        self._running[self._function.remote(task.source, task.options, task.uploads, courier)] = task

    def _save_checkpoints(self) -> None:
        tasks = {task.key: task for task in self._running.values()}
        for _ in range(0 if self._queue is None else self._queue.size()):
            with suppress(Empty):  # The queue's own process may have been lost since.
                key, content = self._queue.get_nowait()
                if task := tasks.get(key):
                    task.checkpoint.write(pickle.loads(content))
                    task.losses = 0


def _run_remotely(
    source: Mapping[str, Any],
    options: RunOptions,
    uploads: Sequence[Any] = (),
    courier: _Courier | None = None,
) -> Run | DynfuseError:
    import ray

    context = ray.get_runtime_context()
    if gpu := ",".join(context.get_accelerator_ids()["GPU"]):
        os.environ.update(dict.fromkeys(_GPU_MASKS, gpu))
    try:
        with as_dynfuse_errors(), tempfile.TemporaryDirectory(prefix="dynfuse-") as folder:
            download(uploads, Path(folder))
            if LANGUAGE_MODEL in source:
                # A model's plans include its own step as a file.
                (file := Path(folder, "spec.yaml")).write_text(write_yaml(source), encoding="utf-8")
                run = generate(resolve_generation(read_document(file), {}), options, keeper=courier)
            else:
                spec = Definition(read_document(source, Path(folder))).resolve()
                run = execute(spec, options, keeper=courier)
    except DynfuseError as error:
        error.location = None
        return error
    worker = f"node {context.get_node_id()[:8]}, process {os.getpid()}" + (gpu and f", GPU {gpu}")
    report = run.report.model_copy(update={"environment": {**run.report.environment, "worker": worker}})
    return replace(run, report=report)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    settings: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address == "local":
        os.environ.update(_LOCAL_ENVIRONMENT)
        settings |= _WITHOUT_API_SERVER
    try:
        import ray
    except ImportError:
        raise SpecError("--cluster needs the ray extra: install dynfuse[ray]") from None
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, **settings)
        except (OSError, ValueError, RuntimeError) as error:
            raise DeviceError(f"cannot join the Ray cluster '{address}': {error}") from error
        yield ray
