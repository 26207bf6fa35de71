"""8-bit networks on a CPU, beside f32 and ONNX Runtime: python -m benchmarks.quantized_cpu FOLDER.

FOLDER has ResNet-18 as `python -m tests.support.quantized_networks resnet18 FOLDER` leaves it, and MiniLM is
downloaded. The runtimes take turns, and each time is the least of all its runs.
"""

import argparse
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_download

import dynfuse
from dynfuse.ir.dtypes import Array
from dynfuse.runtime import open_device

Feed = Mapping[str, Array]
_RUNS_IN_A_TURN = 10
#: Longer than a runtime's idle threads spin.
_PAUSE = 0.25
#: Of our 8-bit result's distance from the f32 one, to that of ONNX Runtime's exact sums.
_MOST_ERROR_RATIO = 1.5


def _networks(folder: Path) -> Iterator[tuple[str, Path, Path, Feed]]:
    """A name, the f32 model, the quantised one, and their inputs."""
    pixels = (np.load(folder / "resnet18_photos.npy")[:16] / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    images = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)
    for batch in (1, 16):
        models = folder / "resnet18.onnx", folder / "resnet18_QOperator.onnx"
        yield f"ResNet-18, batch {batch}", *models, {"x": images[:batch]}
    plain, quantized = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))
        for name in ("model", "model_quantized")
    )
    for tokens in (16, 128):
        ids = np.random.default_rng(0).integers(2000, 12000, (1, tokens))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield f"MiniLM, {tokens} tokens", plain, quantized, feed


def _ours(model: Path, feed: Feed, device: str) -> Callable[[], Array]:
    pipeline = dynfuse.compile(model, device=device)
    return lambda: next(iter(pipeline.run(feed).values()))


def _peer(model: Path, feed: Feed, threads: int, is_exact: bool = False) -> Callable[[], Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def _least_seconds(run: Callable[[], Array]) -> float:
    time.sleep(_PAUSE)
    return min(timeit.repeat(run, number=1, repeat=_RUNS_IN_A_TURN))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    threads = open_device(options.device).info.compute_units
    print("| network | f32, ms | int8, ms | ONNX Runtime's f32, ms | its int8, ms | its exact int8, ms |")
    print("| --- | --: | --: | --: | --: | --: |")
    for name, plain, quantized, feed in _networks(options.folder):
        runs = [_ours(model, feed, options.device) for model in (plain, quantized)]
        runs += [_peer(model, feed, threads) for model in (plain, quantized)]
        runs.append(_peer(quantized, feed, threads, is_exact=True))
        _, ours, wanted, _, exact = (run() for run in runs)
        if not np.linalg.norm(ours - wanted) <= _MOST_ERROR_RATIO * np.linalg.norm(exact - wanted):
            raise SystemExit(f"{name}: the 8-bit result is further from the f32 one than ONNX Runtime's is")
        seconds = np.min([[_least_seconds(run) for run in runs] for _ in range(options.turns)], axis=0)
        print(f"| {name} | {' | '.join(f'{each * 1e3:.1f}' for each in seconds)} |", flush=True)


if __name__ == "__main__":
    main()
