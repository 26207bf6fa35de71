"""Spreads jobs over a Ray cluster. Files travel through Ray, so its machines need share no disk."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dynfuse.errors import DeviceError, DynfuseError, SpecError
from dynfuse.experiments.jobs import Job, RunOptions
from dynfuse.experiments.run.execution import Run, execute
from dynfuse.experiments.run.kept_tensors import specs_to_run
from dynfuse.experiments.run.outcomes import Outcome, as_dynfuse_errors, outcome_of_error, outcome_of_runs
from dynfuse.experiments.store.flattened_spec import flatten_spec
from dynfuse.spec import Definition, Spec, read_document
from dynfuse.spec.data.file_sets import FileSet
from dynfuse.spec.data.files import DataFile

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


def run_on_cluster(jobs: Iterable[Job], options: RunOptions, address: str) -> Generator[Outcome, None, None]:
    """Outcomes as they finish. Specs are resolved here, so that errors keep their places."""
    with _connected(address) as ray:
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if (options.device or "").lower() != "cpu" else 0
        # A driver lists its GPUs once in a process, so a task with a GPU gets a process of its own.
        own_gpu = {"num_gpus": 1, "max_calls": 1} if gpus else {}
        task = ray.remote(num_cpus=1, max_retries=1, **own_gpu)(_run_remotely)
        # Results wait in the cluster's memory until they are collected, so only so many are under way.
        most_running = 2 * max(gpus or int(resources.get("CPU", 0)), 1)
        uploaded: dict[str, Any] = {}

        def submit(spec: Spec) -> Any:
            used: dict[str, Any] = {}

            def upload(file: DataFile | FileSet) -> str:
                name = file.sha256 + ("" if isinstance(file, FileSet) else file.path.suffix)
                if name not in uploaded:
                    uploaded[name] = ray.put(_contents(file))
                used[name] = uploaded[name]
                return name

            source = {**flatten_spec(spec, upload), "lock": spec.definition.lock.model_dump()}
            return task.remote(source, options, **used)

        waiting, running = deque(jobs), dict[Any, tuple[Job, list[Spec], list[Any]]]()
        while waiting or running:
            try:
                if waiting and len(running) < most_running:
                    job = waiting.popleft()
                    with as_dynfuse_errors():
                        specs = specs_to_run(job)
                        tasks = [submit(spec) for spec in specs]
                        running[tasks[-1]] = job, specs, tasks
                    continue
                (finished,), _ = ray.wait(list(running))
                job, specs, tasks = running.pop(finished)
                outcome = outcome_of_runs(job, specs, [_collect(ray, each) for each in tasks])
            except DynfuseError as error:
                outcome = outcome_of_error(job, error)
            yield outcome


def _contents(file: DataFile | FileSet) -> dict[str, bytes]:
    """By the paths below the name that it is given."""
    members = file.members if isinstance(file, FileSet) else [""]
    return {member: (file.path / member).read_bytes() for member in members}


def _collect(ray: Any, finished: Any) -> Run:
    try:
        reply: Run | DynfuseError = ray.get(finished)
    except ray.exceptions.RayError as error:
        raise DeviceError(
            f"the cluster failed to run it; is dynfuse installed on every node? {error}"
        ) from error
    if isinstance(reply, DynfuseError):
        raise reply
    return reply


def _run_remotely(
    source: Mapping[str, Any], options: RunOptions, **files: dict[str, bytes]
) -> Run | DynfuseError:
    import ray

    context = ray.get_runtime_context()
    if gpu := ",".join(context.get_accelerator_ids()["GPU"]):
        os.environ.update(dict.fromkeys(_GPU_MASKS, gpu))
    try:
        with as_dynfuse_errors(), tempfile.TemporaryDirectory(prefix="dynfuse-") as folder:
            for name, contents in files.items():
                for member, content in contents.items():
                    (path := Path(folder, name, member)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
            run = execute(Definition(read_document(source, Path(folder))).resolve(), options)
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
