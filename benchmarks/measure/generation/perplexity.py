"""SmolLM2's perplexity under a language model's `bits`, beside that under plain rounding and gguf's Q4_0."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import dynfuse
from benchmarks.measure.generation import smollm
from benchmarks.results import Perplexity
from dynfuse.ir.dtypes import Array
from dynfuse.models.calibration import can_be_calibrated
from dynfuse.models.checkpoint import open_checkpoint
from dynfuse.models.pages import PAGE, pages_for
from dynfuse.models.plans import RowPlan, measured_calibration
from dynfuse.pipeline import Engine
from dynfuse.runtime import open_device

#: Articles I to IV of the Constitution of the United States, which is in the public domain, from GNU
#: miscfiles, with each paragraph on one line.
_TEXT = Path(__file__).with_name("us_constitution.txt")
_SPEC = Path(__file__).with_name("perplexity.yaml")
_WINDOW = 1024


def measure_perplexity(device: str | None) -> Perplexity:
    folder = smollm.fetch()
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(_TEXT.read_text(encoding="utf-8")).ids
    windows = np.array(ids[: len(ids) // _WINDOW * _WINDOW]).reshape(-1, _WINDOW)
    values = {
        name: model_perplexity(windows, folder, bits, device)
        for name, bits in {"f16": 16, "8 bits": 8, "4 bits": 4}.items()
    }
    values["4 bits, plain"] = perplexity(windows, {"model": str(folder), "bits": 4}, device)
    with tempfile.TemporaryDirectory() as rounded:
        weights = {name: as_q4_0(weight) for name, weight in smollm.read_weights(folder).items()}
        save_file(weights, Path(rounded, "model.safetensors"))
        values["gguf's Q4_0"] = perplexity(windows, {"model": rounded}, device)
    return Perplexity(device=open_device(device).name, tokens=windows[:, 1:].size, values=values)


def model_perplexity(windows: Array, folder: Path, bits: int, device: str | None) -> float:
    """With the weights that `LanguageModel` makes. A step has a row for each token of a window."""
    checkpoint, engine, length = open_checkpoint(folder), Engine(open_device(device)), windows.shape[1]
    params = {**checkpoint.params, "precision": "f16", "bits": bits}
    pages = pages_for(length)
    sizes = {"length": 1, "context": pages * PAGE, "pool": pages}
    plan = RowPlan(checkpoint.spec, params | sizes, length, True, None)
    if can_be_calibrated(plan.spec):
        plan.calibrate(measured_calibration(checkpoint, params, engine))
    places: dict[str, Array] = {
        "starts": np.arange(length),
        "pages": np.tile(np.arange(pages, dtype=np.int32), (length, 1)),
    }
    stepper, losses = engine.stepper(), []
    for window in windows:
        stepper.start(plan.spec, {"tokens": window[:, None], "last": np.zeros(length, np.int64), **places})
        stepper.run(1)
        logits = np.asarray(stepper.results()["logits"])[:-1]
        logits = logits - logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(length - 1), window[1:]])
    return _exp_of_mean(losses)


def perplexity(windows: Array, params: Mapping[str, Any], device: str | None) -> float:
    """With those of llama.yaml. Each row of `windows` is read from an empty cache."""
    pipeline = dynfuse.compile(_SPEC, {**params, "length": windows.shape[1]}, device)
    losses = [pipeline.run({"tokens": window[None]})["losses"] for window in windows]
    return _exp_of_mean(losses)


def _exp_of_mean(losses: list[Array]) -> float:
    return round(float(np.exp(np.mean(losses, dtype=np.float64))), 4)


def as_q4_0(weight: Array) -> Array:
    """Norms' scales stay as they are, as in llama.yaml."""
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    return gguf.dequantize(gguf.quantize(weight, q4_0), q4_0) if weight.ndim == 2 else weight
