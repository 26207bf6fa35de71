"""Checks, times and profiles dynfuse's side of a row of batched generation.

The public interface has no single steps, so this reaches for the scheduler behind it.
"""

import itertools
import time
from dataclasses import replace

import numpy as np

import dynfuse
from benchmarks.measure.batches.rounded_weights import rounded_weights
from benchmarks.measure.batches.trial import Trial
from benchmarks.measure.generation.steps import check_generated, profile_by_kind
from benchmarks.measure.peers import configure_torch, median_us
from benchmarks.measure.workers import GpuLock, add_details
from benchmarks.results import Run
from benchmarks.rows.batches import Work
from dynfuse.graph import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.models.pages import PAGE
from dynfuse.models.settings import Sampling
from dynfuse.models.steps import Chain

#: Of each sequence, before its last step is taken again and again.
_NEW_TOKENS = 8
_CHECKED_SEQUENCES = 3


def time_model(trial: Trial, gpu: GpuLock) -> Run:
    """It is a worker's job. The profile is written before the check, which may refuse the time."""
    configure_torch()
    sizes, work, start = trial.sizes, trial.row.work, time.perf_counter()
    longest = {
        Work.DECODING: 2 * sizes["keys"],
        Work.PREFILL: sizes["prompt"],
        Work.MIXED: 2 * sizes["longest"],
    }
    context, bits = longest[work] + _NEW_TOKENS * (work is not Work.DECODING), sizes["bits"]
    prompts = _prompts(trial)
    with gpu.shared():
        model = dynfuse.LanguageModel(trial.folder, sizes["batch"], context, bits, "bf16", trial.device_type)
        ready_s = time.perf_counter() - start
        completions = model.generate(prompts[: sizes["batch"]], 1 if work is Work.PREFILL else _NEW_TOKENS)
    scheduler, decoding = model._generator.scheduler, model._generator.plans.decoding
    with gpu.exclusive():
        chain = _chain(model, work)
        match work:
            case Work.DECODING:
                # Each sequence has reached the end of its pages, where it stays.
                time_us = median_us(lambda: chain.launch(1), decoding.workload.launcher.wait)
            case Work.PREFILL:
                time_us = _time_prompt(model, prompts[0])
            case Work.MIXED:
                time_us = _time_call(trial, model, prompts)
        if work is Work.PREFILL:
            # Sampling has moved every row to the prompt's end, where attention would have twice the work.
            starts = chain._loaded[0][0].variables["starts"]
            starts.write(np.arange(starts.tensor.size) * PAGE % sizes["prompt"])
        profiles = [(executor.plan, executor.profile(3)) for executor, _ in chain._loaded]
    lines = [f"{trial.row.name}: {time_us:.1f} us; the model was ready in {ready_s:.1f} s; {scheduler.work}"]
    for plan, times in profiles:
        lines += profile_by_kind(plan.stage_kernels(Stage.RUN), times)
    add_details(trial.details, *lines)
    with gpu.shared():
        checkpoint = replace(trial.checkpoint(), given=rounded_weights(decoding)).to(trial.place)
        error_share = max(
            check_generated(checkpoint, prompt[None], np.array([each.tokens]))
            for prompt, each in zip(prompts, completions[:_CHECKED_SEQUENCES], strict=False)
        )
    return Run.of(profiles[0][0], trial.machine, time_us, error_share)


def mixed_lengths(trial: Trial) -> Array:
    """Of the prompts, and of their completions."""
    longest = trial.sizes["longest"]
    return np.random.default_rng(0).integers(max(longest // 10, 1), longest + 1, (2, trial.sizes["prompts"]))


def _prompts(trial: Trial) -> list[Array]:
    sizes = trial.sizes
    match trial.row.work:
        case Work.DECODING:
            spread = np.linspace(-1, 1, sizes["batch"] + 2)[1:-1] * sizes["keys"] / 8
            lengths = sizes["keys"] - _NEW_TOKENS + 1 + spread.round().astype(int)
        case Work.PREFILL:
            lengths = np.array([sizes["prompt"]])
        case Work.MIXED:
            lengths = mixed_lengths(trial)[0]
    random = np.random.default_rng(1)
    return [random.integers(trial.model.vocabulary, size=each) for each in lengths]


def _chain(model: dynfuse.LanguageModel, work: Work) -> Chain:
    """The plans of a full step, with its sampling."""
    plans = model._generator.plans
    plan = plans.prefill if work is Work.PREFILL else plans.decoding
    return model._generator.scheduler._chains.of(plan, plan.rows)


def _time_prompt(model: dynfuse.LanguageModel, prompt: Array) -> float:
    """Each call's prompt starts with other tokens, so it finds no page in the cache."""
    shifts = itertools.count(1)
    return median_us(lambda: model.generate([np.roll(prompt, next(shifts))], new_tokens=1))


def _time_call(trial: Trial, model: dynfuse.LanguageModel, prompts: list[Array]) -> float:
    generator, start = model._generator, time.perf_counter()
    # Reversed, they share no pages with those that were checked.
    sequences = [
        generator.sequence(prompt[::-1], Sampling(int(count)))
        for prompt, count in zip(prompts, mixed_lengths(trial)[1], strict=True)
    ]
    list(generator.completions(sequences))
    return (time.perf_counter() - start) * 1e6
