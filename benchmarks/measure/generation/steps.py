"""Checks and times dynfuse's steps for a generation row."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import dynfuse
from benchmarks.measure.generation import reference
from benchmarks.measure.generation.checkpoint import WORD, Checkpoint
from benchmarks.measure.generation.sizes import THETA, Sizes
from benchmarks.measure.peers import SAMPLES, configure_torch
from benchmarks.measure.workers import GpuLock, add_details
from benchmarks.results import Run
from benchmarks.rows.table import LLAMA
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Kernel, Plan

#: No token has this number, so `until` is tested in every step and never holds.
NO_END = -1
#: After the prompt's own step.
_WARM_UP = 7
_TIMED = 49


@dataclass(frozen=True)
class Trial:
    """One row, on a checkpoint that has been written to `folder`."""

    name: str
    sizes: Sizes
    folder: Path
    device: str
    target: str | None
    #: PyTorch's name for the device.
    place: str
    machine: str
    details: Path


def prompt_length(sizes: Sizes) -> int:
    """Such that the middle one of the timed steps sees `sizes.keys` keys."""
    return sizes.keys - _WARM_UP - (_TIMED + 1) // 2


def llama_params(sizes: Sizes, folder: Path) -> dict[str, object]:
    return {
        "model": str(folder),
        # `compile` plans for the spec's own prompt, so one of another length would cost a plan.
        "prompt": " ".join([WORD] * prompt_length(sizes)),
        "precision": "bf16",
        "bits": sizes.bits,
        "context": sizes.context,
        "layers": sizes.model.layers,
        "heads": sizes.model.heads,
        "key_heads": sizes.model.key_heads,
        "head_size": sizes.model.head_size,
        "theta": THETA,
        "end_token": NO_END,
    }


def time_steps(trial: Trial, gpu: GpuLock) -> Run:
    """It is a worker's job. The profile is written before the check, which may refuse the time."""
    configure_torch()
    size = (SAMPLES, 1, prompt_length(trial.sizes))
    prompts = np.random.default_rng(0).integers(trial.sizes.model.vocabulary, size=size)
    params = llama_params(trial.sizes, trial.folder)
    with gpu.shared():
        start = time.perf_counter()
        loop = dynfuse.compile(LLAMA, params, trial.device, target=trial.target).loop()
        loop.run({"tokens": prompts[0]}, steps=1 + _WARM_UP)
        ready_s = time.perf_counter() - start
    with gpu.exclusive():
        times, tokens = zip(*(_sample(loop, prompt) for prompt in prompts), strict=True)
        plan, kernel_times = _profile(loop)
    time_us, kernels = statistics.median(times), plan.stage_kernels(Stage.RUN)
    add_details(
        trial.details,
        f"{trial.name}: {time_us:.1f} us a step, from {min(times):.1f} to {max(times):.1f}; "
        f"the first tokens took {ready_s:.1f} s",
        *profile_by_kind(kernels, kernel_times),
        *(f"warning: {warning}" for warning in plan.warnings),
    )
    checkpoint = Checkpoint.draw(trial.sizes.model).rounded(trial.sizes.bits)
    with gpu.shared():
        error_share = check_generated(checkpoint.to(trial.place), prompts[:, 0], np.stack(tokens))
    return Run.of(plan, trial.machine, time_us, error_share)


def time_run(loop: dynfuse.Loop, steps: int) -> tuple[float, Array]:
    """Microseconds a step, by the host clock over one call, and the tokens."""
    start = time.perf_counter()
    tokens = loop.run(steps=steps)["token"].reshape(-1)
    return (time.perf_counter() - start) / len(tokens) * 1e6, tokens


def _sample(loop: dynfuse.Loop, prompt: Array) -> tuple[float, Array]:
    loop.reset()
    first = loop.run({"tokens": prompt}, steps=1 + _WARM_UP)["token"].reshape(-1)
    time_us, rest = time_run(loop, _TIMED)
    return time_us, np.concatenate([first, rest])


def _profile(loop: dynfuse.Loop) -> tuple[Plan, dict[str, float]]:
    """Of the loop's next step, on a copy of its states. The public interface has no times of kernels."""
    stepper = loop._stepper
    assert stepper
    inputs = stepper.next_inputs()
    return stepper.executor.plan, stepper.executor.workload.bind(inputs).profile()


def check_generated(checkpoint: Checkpoint, prompts: Array, tokens: Array) -> float:
    """The reference reads dynfuse's own tokens, so that a near tie does not send the two different ways."""
    place = checkpoint.block.device
    generated = torch.from_numpy(tokens).to(place)
    # A token out of range would stop the device before the check could name it.
    fed = generated[:, :-1].clamp(0, checkpoint.model.vocabulary - 1)
    sequences = torch.cat([torch.from_numpy(prompts).to(place), fed], dim=1)
    wanted = reference.forward(checkpoint.model, checkpoint.weight, sequences, last=tokens.shape[1])
    return reference.check_tokens(generated, wanted.logits, checkpoint.most_shortfall)


def profile_by_kind(kernels: Sequence[Kernel], times: Mapping[str, float]) -> list[str]:
    """A line for all the kernels of one computation, such as each layer's attention."""
    kinds: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        kinds.setdefault(kernel.key, []).append(kernel)
    lines = ["  all us count  each us    GB/s TFLOP/s  schedule, the first kernel, configuration"]
    for alike in kinds.values():
        first, total = alike[0], max(sum(times[kernel.name] for kernel in alike), 1e-3)
        rate = sum(kernel.bytes_moved for kernel in alike) / total / 1e3
        teraflops = sum(kernel.flops for kernel in alike) / total / 1e6
        settings = " ".join(f"{name}={value}" for name, value in first.choice.configuration.items())
        figures = f"{total:8.1f} {len(alike):5} {total / len(alike):8.1f} {rate:7.0f} {teraflops:7.1f}"
        lines.append(f"{figures}  {first.schedule}  {first.name}  {settings}".rstrip())
    return [*lines, f"{sum(times[kernel.name] for kernel in kernels):8.1f} {len(kernels):5}  in kernels"]
