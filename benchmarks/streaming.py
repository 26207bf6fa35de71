"""Training on a data set that streams from a file: python -m benchmarks.streaming [--device D].

The scoreboard's cifar network takes the same number of steps twice. First it takes ten epochs of a small
data set, which a GPU keeps. Then it takes one epoch of a data set that is ten times as large.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import dynfuse

_MODEL = Path(__file__).parents[1] / "specs" / "scoreboard" / "training" / "cifar.yaml"
_EPOCHS = 10


def _write_images(path: Path, batches: int, batch: int) -> None:
    """Not through a memory map, since a child process inherits the peak of its parent."""
    images = np.random.default_rng(0).standard_normal((batch, 32, 32, 3), np.float32)
    with path.open("wb") as file:
        header = {"descr": images.dtype.str, "fortran_order": False, "shape": (batches * batch, 32, 32, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines([images.data] * batches)


def _train(path: Path, epochs: int, options: argparse.Namespace) -> tuple[float, float]:
    """Examples a second after the first steps, and the most megabytes that the process has held."""
    images = np.load(path, mmap_mode="r")
    spec = {
        "include": str(_MODEL),
        "steps": {"epochs": epochs},
        "batches": {"of": ["x", "labels"], "size": "$batch", "shuffle": True},
        "train": {"loss": "loss", "optimizer": "adamw", "lr": 3e-4},
        "tensors": {"loss": {"metric": "min"}},
    }
    pipeline = dynfuse.compile(spec, {"batch": options.batch, "width": options.width}, options.device)
    loop = pipeline.loop({"x": images, "labels": np.arange(len(images)) % 10})
    loop.run(steps=options.steps // _EPOCHS)
    steps, start = options.steps - options.steps // _EPOCHS, time.perf_counter()
    loop.run(steps=steps)
    rate = steps * options.batch / (time.perf_counter() - start)
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _train_apart(path: Path, epochs: int, options: argparse.Namespace) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_train, path, epochs, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=500, help="a multiple of ten")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.npy"), Path(folder, "large.npy")
        _write_images(small, options.steps // _EPOCHS, options.batch)
        _write_images(large, options.steps, options.batch)
        _train_apart(small, _EPOCHS, options)  # It fills the caches, whose filling takes memory.
        print("| file | epochs | examples a second | the process's peak, MB |\n| --: | --: | --: | --: |")
        for path, epochs in ((small, _EPOCHS), (large, 1)) * options.repeat:
            rate, peak = _train_apart(path, epochs, options)
            print(
                f"| {path.stat().st_size / 1e6:,.0f} MB | {epochs} | {rate:,.0f} | {peak:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
