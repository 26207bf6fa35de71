"""How long a user waits, from starting a process: python -m benchmarks.warm_start [--device D].

Each case runs once with an empty cache of dynfuse's, and then several times with what that has left.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_EXAMPLES = _ROOT / "specs" / "examples"
_EMBED_SENTENCES = """
import sys
import numpy as np
import dynfuse

pipeline = dynfuse.compile({
    "include": sys.argv[1],
    "buckets": {"sequence_length": [16, 32, 64]},
    "tensors": {"input_ids": {"shape": ["$batch_size", "$sequence_length"], "dtype": "i64"}},
})
for length in range(5, 45, 2):
    pipeline.run({"input_ids": np.arange(2000, 2000 + length)[None]})
print("done", flush=True)
"""
_EMBED_BATCH = """
import sys
import numpy as np
import dynfuse

dynfuse.compile(sys.argv[1]).run({"input_ids": np.random.default_rng(0).integers(1000, 9000, (500, 20))})
print("done", flush=True)
"""
#: Python's arguments. The clock stops at the first byte on standard output.
_CASES = {
    "MiniLM on 500 sentences": ["-c", _EMBED_BATCH, _EXAMPLES / "minilm.yaml"],
    "MiniLM on 20 sentence lengths": ["-c", _EMBED_SENTENCES, _EXAMPLES / "minilm.yaml"],
    "SmolLM2's first token": ["-m", "dynfuse.cli", "run", _EXAMPLES / "llama.yaml", "--repeat", "1"],
}


def _seconds_to_output(arguments: list[str | Path], folder: str, device: str | None) -> float:
    environment = os.environ | {"DYNFUSE_CACHE_DIR": folder} | ({"DYNFUSE_DEVICE": device} if device else {})
    command, start = [sys.executable, *arguments], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(process.returncode)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--repeat", type=int, default=5, help="warm starts of each case")
    options = parser.parse_args()
    compileall.compile_dir(_ROOT / "runner", quiet=1)  # As pip does when it installs.
    print("| seconds | cold | warm, median | warm, range |\n| --- | --: | --: | --: |")
    for name, arguments in _CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (
                _seconds_to_output(arguments, folder, options.device) for _ in range(1 + options.repeat)
            )
        median = statistics.median(warm)
        print(f"| {name} | {cold:.1f} | {median:.2f} | {min(warm):.2f} to {max(warm):.2f} |", flush=True)


if __name__ == "__main__":
    main()
