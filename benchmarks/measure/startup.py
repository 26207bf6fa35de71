"""The time to a model's first result, each in a process of its own. Imports are outside the clock."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.results import Startup
from benchmarks.rows.table import ROOT, ROWS

_ROW = ROWS["resnet50_b64"]
#: Where dynfuse, NVIDIA's driver, PoCL, Inductor and Triton keep compiled code.
_CACHES = (
    "DYNFUSE_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "POCL_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def measure_startup(machine: str, device: str, with_peer: bool) -> Startup:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: f"{folder}/{name}" for name in _CACHES}

        def seconds(*arguments: str) -> float:
            command = [sys.executable, "-m", "benchmarks.measure.startup", *arguments]
            done = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True)
            return round(float(done.stdout.split()[-1]), 2)

        cold, warm = seconds("dynfuse", device), seconds("dynfuse", device)
        return Startup(
            machine=machine, cold_s=cold, warm_s=warm, torch_compile_s=seconds("torch") if with_peer else None
        )


def _dynfuse_seconds(device: str) -> float:
    """Reading the spec, opening the device, drawing weights and an input, building, and one run."""
    from dynfuse import compile

    start = time.perf_counter()
    compile(_ROW.path(), device=device).run({})
    return time.perf_counter() - start


def _torch_seconds() -> float:
    """torch.compile's first call, with the model and its input already on the device."""
    import torch

    from benchmarks.measure.peers import configure_torch
    from benchmarks.rows.samples import draw

    configure_torch()
    torch.backends.cudnn.benchmark = True
    sample = draw(_ROW, _ROW.load(), "cuda")
    model = torch.compile(sample.model(), fullgraph=True, dynamic=False)
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(*sample.inputs).cpu()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_torch_seconds() if sys.argv[1] == "torch" else _dynfuse_seconds(sys.argv[2]))
