"""Runs a language model on its prompts: compile, generate, measure."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass

import numpy as np

from dynfuse.experiments import records
from dynfuse.experiments.generation import Generation, model_settings
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.run.checkpointing import CompletionSaver, Keeper, as_checkpointed
from dynfuse.experiments.run.execution import Run, describe_device, engine_for
from dynfuse.experiments.run.rendering import OnText, Rendered
from dynfuse.experiments.store import make_records
from dynfuse.experiments.store.completions import as_lines, as_outputs
from dynfuse.experiments.store.locks import lock_differences, make_lock
from dynfuse.ir.dtypes import Array
from dynfuse.models.completions import Completion
from dynfuse.models.generator import TextGenerator, Timing
from dynfuse.models.pages import PAGE
from dynfuse.models.plans import Plans
from dynfuse.models.settings import Sampling
from dynfuse.models.steps import Chains
from dynfuse.runtime import Device, Executor, Progress, open_device

#: The name of a single prompt's text.
_ANSWER = "completion"
_SHOWN_COMPLETIONS, _SHOWN_CHARACTERS = 10, 4000
_PROFILE_PASSES = 3


class ModelCache:
    """Holds the latest model, for the points of a sweep."""

    def __init__(self) -> None:
        self._latest: tuple[object, Plans] | None = None

    def plans(self, generation: Generation, options: RunOptions, device: Device, progress: Progress) -> Plans:
        key = generation.document, generation.model_files.stamp(), model_settings(generation.params)
        if self._latest is None or self._latest[0] != (key, options, device.name):
            self.clear()
            engine, lock = engine_for(generation, options, device, progress), generation.lock.model_dump()
            plans = Plans(generation.checkpoint, generation.settings, engine, lock)
            self._latest = (key, options, device.name), plans
        return self._latest[1]

    def clear(self) -> None:
        """The device may have no room for two."""
        if self._latest:
            self._latest = None
            gc.collect()


def generate(
    generation: Generation,
    options: RunOptions,
    progress: Progress | None = None,
    on_text: OnText | None = None,
    keeper: Keeper | None = None,
    cache: ModelCache | None = None,
) -> Run:
    progress = progress or (lambda label, done, total: None)
    prompts = generation.tokenized()
    options = options.for_run(generation)
    device = open_device(options.device)
    options = as_checkpointed(options, keeper, device)

    progress("Compiling", 0, 0)
    start = time.perf_counter()
    model = (cache or ModelCache()).plans(generation, options, device, progress)
    compile_seconds = time.perf_counter() - start
    at_once = min(len(prompts), model.batch)
    decoding = model.decoding.at(model.decoding.rows_for(at_once))[1]
    plans = {name: each.workload.plan for name, each in model.by_name.items()} | {"decoding": decoding.plan}
    every_plan = list(plans.values())

    saver = (
        CompletionSaver(keeper, generation, every_plan, device) if keeper and generation.has_steps else None
    )
    answers = _answer(generation, model, prompts, progress, on_text, saver)
    repeats = [_answer(generation, model, prompts, progress) for _ in range(options.repeat or 0)] or [answers]
    samples = [each.seconds * 1e6 for each in repeats]
    completions = [answers.completions[place] for place in range(len(prompts))]
    outputs = as_outputs(completions)

    progress("Timing", 0, 0)
    length = statistics.fmean(map(len, prompts)) + outputs["lengths"].mean() / 2
    step_us, times = (None, {}) if options.repeat == 0 else _profile(model, at_once, int(length))
    lock = make_lock(generation, every_plan, device)
    explanation, sources = make_records.explain_model(generation, model, plans)
    changes = [*lock_differences(generation, every_plan, lock), *(saver.warnings if saver else ())]
    firsts = [each.first_token_seconds * 1e6 for each in repeats if each.first_token_seconds]
    report = records.Report(
        **dict(
            explanation,
            kernels=[
                each.model_copy(update={"time_us": times.get(each.name)}) for each in explanation.kernels
            ],
            warnings=[*changes, *generation.warnings, *explanation.warnings],
        ),
        status="passed",
        device=describe_device(device, decoding.launcher.name, with_ceilings=bool(times)),
        environment=make_records.environment(),
        timing=records.Timing(
            compile_s=compile_seconds, median_us=statistics.median(samples), samples_us=samples
        ),
        generation=records.GenerationRecord(
            prompts=len(prompts),
            prompt_tokens=sum(map(len, prompts)),
            new_tokens=len(outputs["tokens"]),
            finishes=Counter(each.finish for each in completions),
            tokens_per_second=len(outputs["tokens"]) * 1e6 / statistics.median(samples),
            first_token_us=statistics.median(firsts) if firsts else None,
            step_us=step_us,
            resumed_after=saver.resumed_after if saver else None,
            shown=_shown(generation, completions),
        ),
        checks=[],
        outputs=[
            make_records.describe_output(name, array, _rtol(model, array)) for name, array in outputs.items()
        ],
    )
    single = {} if generation.prompt_file else {_ANSWER: completions[0].text}
    rendered = Rendered({name: f"{name}.txt" for name in single}, single)
    return Run(report, outputs, sources, lock, rendered, as_lines(generation.prompts, answers.completions))


@dataclass(frozen=True)
class _Answers:
    #: By their prompts' places.
    completions: dict[int, Completion]
    seconds: float
    #: None if a checkpoint had all the completions.
    first_token_seconds: float | None


def _answer(
    generation: Generation,
    model: Plans,
    prompts: Sequence[Array],
    progress: Progress,
    on_text: OnText | None = None,
    saver: CompletionSaver | None = None,
) -> _Answers:
    """With an empty cache, so that no time gains from an earlier run's prefixes."""
    generator = TextGenerator(generation.checkpoint, model)
    # What a driver does only at a first launch is no part of the time.
    dict(generator.completions([generator.sequence([0], Sampling(new_tokens=2), "a trial of token 0")]))
    finished, earlier = (saver.restored(), saver.seconds) if saver else ({}, 0)
    places = [place for place in range(len(prompts)) if place not in finished]
    sequences = [
        generator.sequence(prompts[place], generation.sampling, location=generation.prompts[place].location)
        for place in places
    ]
    progress("Prompts", len(finished), len(prompts))
    if on_text and not generation.prompt_file:
        timing = Timing()
        completion = _streamed(generator.pieces(sequences[0], timing), on_text)
        return _Answers({0: completion}, timing.seconds, timing.first_token_seconds)
    with saver.saving(finished) if saver else nullcontext(lambda: None) as save_if_due:
        timing = Timing()
        with closing(generator.completions(sequences, timing, save_if_due)) as completions:
            for at, completion in completions:
                finished[places[at]] = completion
                progress("Prompts", len(finished), len(prompts))
    return _Answers(finished, earlier + timing.seconds, timing.first_token_seconds)


def _streamed(pieces: Generator[str, None, Completion], on_text: OnText) -> Completion:
    with closing(pieces):
        while True:
            try:
                on_text(_ANSWER, next(pieces))
            except StopIteration as end:
                on_text(_ANSWER, None)
                completion: Completion = end.value
                return completion


def _profile(model: Plans, count: int, length: int) -> tuple[float, dict[str, float]]:
    """The microseconds of a decoding step and of its kernels, on so many sequences of this length."""
    rows = model.decoding.rows_for(count)
    chains = Chains(model)
    executor = Executor(model.decoding.at(rows)[1], dict(chains.cache))
    used = min(length, model.context - 1) // PAGE + 1
    pages = np.zeros((rows, model.table), np.int32)
    pages[:count, :used] = np.arange(count * used).reshape(count, used) % (model.pool - 1) + 1
    inputs = {
        "tokens": np.arange(rows)[:, None] % model.vocabulary,
        "starts": np.where(np.arange(rows) < count, min(length, model.context - 1), 0),
        "pages": pages,
        "last": np.zeros(rows, np.int64),
    }
    chains.clear_up_to(pages.max().item())
    executor.bind({name: array for name, array in inputs.items() if name in executor.inputs})
    return executor.time_runs(1)[0], executor.profile(_PROFILE_PASSES)


def _rtol(model: Plans, array: Array) -> float:
    """Log-probabilities are as exact as the cache that they come from."""
    spec = model.decoding.spec
    return (
        max(spec.inputs[name].tensor.dtype.tolerance for name in spec.states)
        if array.dtype.kind == "f"
        else 0
    )


def _shown(generation: Generation, completions: Sequence[Completion]) -> list[records.CompletionRecord]:
    return [
        records.CompletionRecord(
            prompt=_shortened(prompt.as_text),
            text=_shortened(completion.text),
            tokens=len(completion.tokens),
            finish=completion.finish,
        )
        for prompt, completion in zip(generation.prompts[:_SHOWN_COMPLETIONS], completions, strict=False)
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
