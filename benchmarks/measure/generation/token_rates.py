"""SmolLM2's tokens a second on a CPU, through dynfuse and through llama.cpp."""

import shutil
import statistics
import tempfile
from pathlib import Path

import dynfuse
from benchmarks.measure.generation import llama_cpp, smollm
from benchmarks.measure.generation.steps import NO_END, time_run
from benchmarks.results import TokenRate, TokenRates
from benchmarks.rows.table import LLAMA
from dynfuse.errors import SpecError
from dynfuse.runtime import open_device

_TOKENS = 128
_SAMPLES = 15
_PEER_SAMPLES = 5


def measure_token_rates(device: str, llama_bench: str) -> TokenRates:
    if shutil.which(llama_bench) is None:
        raise FileNotFoundError(f"there is no program '{llama_bench}'; give its path with --llama-bench")
    opened = open_device(device)
    if opened.type != "cpu":
        raise SpecError(f"{opened.name} is not a CPU")
    folder, threads, rates = smollm.fetch(), opened.info.compute_units, []
    ours = _tokens_a_second(folder, device)
    for bits, format_name in llama_cpp.FORMATS.items():
        with tempfile.TemporaryDirectory() as scratch:
            llama_cpp.write_gguf(folder, format_name, path := Path(scratch, "model.gguf"))
            theirs, commit = llama_cpp.bench(llama_bench, path, threads, _TOKENS, _PEER_SAMPLES)
        rates.append(
            TokenRate(
                bits=bits,
                dynfuse=round(ours[bits], 1),
                llama_cpp=round(theirs, 1),
                llama_cpp_format=format_name,
            )
        )
    return TokenRates(device=opened.name, threads=threads, llama_cpp_commit=commit, rates=rates)


def _tokens_a_second(folder: Path, device: str) -> dict[int, float]:
    """By bits. They take turns, since a shared machine's speed drifts from one minute to the next."""
    params = {"model": str(folder), "end_token": NO_END}
    loops = {
        bits: dynfuse.compile(LLAMA, params | {"bits": bits}, device).loop() for bits in llama_cpp.FORMATS
    }
    times: dict[int, list[float]] = {bits: [] for bits in loops}
    for _ in range(_SAMPLES):
        for bits, loop in loops.items():
            loop.reset()
            loop.run(steps=2)  # The prompt, and one token to warm up.
            times[bits].append(time_run(loop, _TOKENS)[0])
    return {bits: 1e6 / statistics.median(each) for bits, each in times.items()}
