"""Plans for ranges beside exact plans and `torch.compile(dynamic=True)`: python -m benchmarks.sizes.

Every result of dynfuse's is checked. The peer is timed in whole calls, and also under a CUDA graph.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import dynfuse
from benchmarks.measure.generation.checkpoint import WORD, Checkpoint, folder_for
from benchmarks.measure.generation.sizes import Sizes
from benchmarks.measure.generation.steps import check_generated, llama_params, profile_by_kind
from benchmarks.measure.peers import captured, configure_torch, median_us, waiter
from benchmarks.measure.workers import GpuLock, Job, WorkerError, add_details, side_by_side
from benchmarks.rows.samples import draw
from benchmarks.rows.table import LLAMA, ROWS
from dynfuse.graph import Stage
from dynfuse.spec import read_value

PEER_BACKEND = "inductor"
_BERT = (1, 19), (1, 100), (1, 384), (3, 50), (8, 77), (8, 200), (16, 129), (24, 61), (33, 140), (48, 300)
#: By the name of a row, the sizes that it is run at.
POINTS: Mapping[str, list[dict[str, int]]] = {
    "bert_b32": [{"batch": batch, "length": length} for batch, length in _BERT],
    "resnet50_b64": [{"batch": batch} for batch in (2, 3, 6, 11, 16, 20, 37, 60, 90, 200)],
    "1b": [{"length": length} for length in (7, 19, 50, 100, 200, 300, 700, 1000, 1500, 3000)],
}
_CONTEXT = 4096
_SAMPLE_US = 20_000


@dataclass(frozen=True)
class Trial:
    row: str
    #: They replace the row's own.
    params: Mapping[str, Any]
    device: str
    checkpoint: Path
    details: Path

    @property
    def place(self) -> str:
        return "cuda" if self.device == "gpu" else "cpu"

    @property
    def decoder(self) -> Sizes:
        return Sizes.of(ROWS["1b"], {"context": _CONTEXT, **self.params})


def time_plans(trial: Trial, sizes: Mapping[str, int], gpu: GpuLock) -> list[float]:
    """With the plan for the sizes' ranges, and with the plan for just them. It is a worker's job."""
    configure_torch()
    with gpu.shared():
        bind = (_prefill if trial.row == "1b" else _network)(trial, sizes)
        # One that is listed is a run-time size, and above the list its ranges are the usual ones.
        bindings = [bind({name: [1] for name in sizes}), bind({})]
        torch.cuda.empty_cache()
    with gpu.exclusive():
        times = [median_us(each.launch, each.wait, _SAMPLE_US) for each in bindings]
        for label, binding in zip(("range", "exact"), bindings, strict=True):
            binding._start({})  # The public interface has no times of kernels.
            executor = binding._stepper.executor
            profile = profile_by_kind(executor.plan.stage_kernels(Stage.RUN), executor.profile(3))
            add_details(trial.details, f"{trial.row} at {sizes}, {label}", *profile)
    return times


def _network(trial: Trial, sizes: Mapping[str, int]) -> Callable[[Any], dynfuse.Binding]:
    row = ROWS[trial.row]
    spec = row.load({**trial.params, **sizes})
    sample = draw(row, spec, trial.place)
    constants, inputs = (
        {name: sample.array(name) for name in x} for x in (spec.graph.constants, spec.graph.inputs)
    )

    def bind(buckets: Any) -> dynfuse.Binding:
        written = {"include": str(row.path()), "buckets": buckets}
        binding = dynfuse.compile(written, spec.given_params, trial.device, constants=constants).bind(inputs)
        binding.launch()
        sample.check(binding.outputs())
        return binding

    return bind


def _prefill(trial: Trial, sizes: Mapping[str, int]) -> Callable[[Any], dynfuse.Binding]:
    prompt = np.random.default_rng(0).integers(trial.decoder.model.vocabulary, size=(1, sizes["length"]))
    params = llama_params(trial.decoder, trial.checkpoint) | {"prompt": " ".join([WORD] * prompt.size)}

    def bind(buckets: Any) -> dynfuse.Binding:
        written = yaml.safe_load(LLAMA.read_text(encoding="utf-8")) | {"buckets": buckets}
        given = {**params, **sizes, "new_tokens": 1, "eps": 1e-5}
        binding = dynfuse.compile(written, given, trial.device).bind({"tokens": prompt})
        binding.launch()
        token = binding.outputs()["token"].reshape(1, 1)
        check_generated(Checkpoint.draw(trial.decoder.model).to(trial.place), prompt, token)
        return binding

    return bind


def time_peer(trial: Trial, points: list[dict[str, int]], gpu: GpuLock) -> list[tuple[float, float]]:
    """At each of the sizes: a whole call, and the same under a CUDA graph if there is a GPU."""
    configure_torch(freezes=trial.row != "1b")
    torch.backends.cudnn.benchmark = True
    with gpu.shared():
        compiled, input_at = _peer_decoder(trial) if trial.row == "1b" else _peer_network(trial)
    wait = waiter(trial.place)
    runs = [partial(compiled, input_at(sizes)) for sizes in points]
    for run in runs:
        run()  # It compiles, and mostly leaves the GPU idle.

    def timed(run: Callable[[], object]) -> tuple[float, float]:
        graphed = captured(run) if trial.place == "cuda" else run
        return median_us(run, wait, _SAMPLE_US), median_us(graphed, wait, _SAMPLE_US)

    with gpu.exclusive():
        return list(map(timed, runs))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=PEER_BACKEND, dynamic=True)


def _peer_network(trial: Trial) -> tuple[Any, Callable[[Mapping[str, int]], torch.Tensor]]:
    row = ROWS[trial.row]
    sample = draw(row, row.load(trial.params), trial.place)

    def input_at(sizes: Mapping[str, int]) -> torch.Tensor:
        graph, like = row.load({**trial.params, **sizes}).graph, sample.inputs[0]
        return torch.randn(graph.tensors[graph.inputs[0]].shape, dtype=like.dtype, device=like.device)

    return _compiled(sample.model()), input_at


def _peer_decoder(trial: Trial) -> tuple[Any, Callable[[Mapping[str, int]], torch.Tensor]]:
    """The whole model takes minutes to compile. So all layers share one's code, and are not frozen."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = trial.decoder.model
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden_width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        tie_word_embeddings=True,
    )
    with torch.device(trial.place):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @_compiled
    def embedded(tokens: torch.Tensor) -> Any:
        x = model.model.embed_tokens(tokens)
        return x, model.model.rotary_emb(x, torch.arange(tokens.shape[1], device=tokens.device)[None])

    decoded = _compiled(lambda layer, x, angles: layer(x, position_embeddings=angles))
    chosen = _compiled(lambda x: model.lm_head(model.model.norm(x[:, -1])).argmax(-1))

    def first_token(tokens: torch.Tensor) -> Any:
        x, angles = embedded(tokens)
        for layer in model.model.layers:
            x = decoded(layer, x, angles)
        return chosen(x)

    return first_token, lambda at: torch.randint(sizes.vocabulary, (1, at["length"]), device=trial.place)


def _table(row: str, points: list[dict[str, int]], results: Mapping[str, Any]) -> str:
    lines = [
        f"| {row}, µs | range | exact | PyTorch | PyTorch under a graph |",
        "| --- | --: | --: | --: | --: |",
    ]
    rows = [[*results[f"{row} {at}"], *results.get(row, [()] * len(points))[at]] for at in range(len(points))]
    for sizes, times in zip(points, rows, strict=True):
        label = ", ".join(f"{name} {size}" for name, size in sizes.items())
        lines.append(f"| {label} | {' | '.join(f'{each:.0f}' for each in times)} |")
    means = (statistics.geometric_mean(each[at] / each[0] for each in rows) for at in range(len(rows[0])))
    return "\n".join([*lines, f"| mean, over the range's time | {' | '.join(f'{x:.2f}' for x in means)} |"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(POINTS), help=f"of {', '.join(POINTS)}")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--set", action="append", default=[], help="NAME=VALUE, in every row that has it")
    parser.add_argument("--points", type=int, default=10, help="how many of each row's sizes")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--details", type=Path, default=Path("details.txt"), help="gets each kernel's time")
    options = parser.parse_args()
    params = {name: read_value(value) for name, _, value in (each.partition("=") for each in options.set)}
    points = {row: POINTS[row][: options.points] for row in options.rows}
    model = Sizes.of(ROWS["1b"], params).model
    with folder_for([model]) as folder:
        if "1b" in points:
            Checkpoint.draw(model).write(folder)
        trials = {row: Trial(row, params, options.device, folder, options.details) for row in points}
        jobs: dict[str, Job] = {
            row: partial(time_peer, trials[row], points[row]) for row in points if not options.no_peers
        }
        # Neighbouring sizes share a range. They start far apart, so that only the first builds its kernels.
        for at in sorted(range(options.points), key=lambda at: at % 3):
            for row in (row for row in points if at < len(points[row])):
                jobs[f"{row} {at}"] = partial(time_plans, trials[row], points[row][at])
        is_gpu, results = options.device == "gpu", {}
        for name, result in side_by_side(jobs, is_gpu, 18 if is_gpu else 1, reuses=True):
            print(f"{name}: {result}", flush=True)
            results |= {} if isinstance(result, WorkerError) else {name: result}
    for row, own in points.items():
        if all(f"{row} {at}" in results for at in range(len(own))):
            print(f"\n{_table(row, own, results)}")
    raise SystemExit(len(results) < len(jobs))


if __name__ == "__main__":
    import_module("benchmarks.sizes").main()  # Workers find the jobs by their module's name.
