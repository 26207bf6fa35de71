"""Times a training row's PyTorch model: in eager mode, or compiled by Inductor or by dynfuse's backend."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch.nn.functional import cross_entropy

from benchmarks.measure.peers import captured, median_us, waiter
from benchmarks.measure.training.trial import Trial
from benchmarks.measure.workers import GpuLock
from benchmarks.results import Contender, TrainingRun
from benchmarks.rows.torch_training import model_and_batch
from dynfuse.runtime.compilation.workers import usable_cores

LEARNING_RATE = 3e-4
_AUTOCAST = {"bf16": torch.bfloat16, "f16": torch.float16}


def time_torch(trial: Trial, contender: Contender, gpu: GpuLock) -> TrainingRun:
    """With the fused AdamW, and on a GPU as one CUDA graph. It is a worker's job."""
    is_gpu = trial.device_type == "gpu"
    torch.set_num_threads(2 if is_gpu else usable_cores())
    torch.backends.cudnn.benchmark = True
    spec = trial.row.untrained(trial.params)
    model, x, labels = model_and_batch(trial.row.name, spec)
    # Waiting here for a turn on the GPU would keep the compilers idle.
    model, x, labels = model.to(trial.place), x.to(trial.place), labels.to(trial.place)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True, capturable=is_gpu)
    start, compiled_at = time.perf_counter(), []

    def seize() -> None:
        compiled_at.append(time.perf_counter())
        gpu.seize()

    loss_of = _compiled(lambda: cross_entropy(model(x).float(), labels), contender, is_gpu, seize)
    dtype, losses = _AUTOCAST.get(spec.params["precision"]), []

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(trial.place, dtype, enabled=dtype is not None, cache_enabled=False):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    with warnings.catch_warnings(record=True) as warned:
        step()
    seize()
    # The backend has memory of its own, which PyTorch's allocator doesn't count.
    peak_bytes = _peak_bytes(step) if is_gpu and contender is not Contender.BACKEND else None
    run: Callable[[], object] = step
    if is_gpu:
        torch.cuda.synchronize()  # The capture warms up on another stream.
        run, replayed_loss = captured(step), losses.pop()
    while len(losses) < trial.steps:
        run()
        if is_gpu:
            losses.append(replayed_loss.clone())
    return TrainingRun(
        machine=trial.machine,
        losses=torch.stack(losses[: trial.steps]).tolist(),
        time_us=round(median_us(run, waiter(trial.place)), 1),
        compile_s=round(compiled_at[0] - start, 1),
        peak_bytes=peak_bytes,
        fell_back=[text for each in warned if "runs in PyTorch" in (text := str(each.message))] or None,
    )


def _compiled(
    function: Callable[[], Any], contender: Contender, is_gpu: bool, seize: Callable[[], None]
) -> Callable[[], Any]:
    """A first run picks cuDNN's and Triton's kernels by timing them, so it must `seize` the GPU."""

    def inductor(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            compiled = torch._inductor.compile(graph, examples)
        seize()
        return compiled

    if contender is Contender.EAGER:
        seize()
        return function
    if contender is Contender.COMPILE:
        return torch.compile(function, fullgraph=True, dynamic=False, backend=inductor)
    options: dict[str, Any] = {"device": None if is_gpu else "cpu"}
    return torch.compile(function, fullgraph=True, dynamic=False, backend="dynfuse", options=options)


def _peak_bytes(step: Callable[[], None]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()
