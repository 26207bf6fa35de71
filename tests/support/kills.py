"""Kills a run at random moments, and checks that each resumes to the bits of an unbroken run.

python -m tests.support.kills specs/examples/digits.yaml 20
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dynfuse.experiments.store.checkpoints import CHECKPOINT, run_so_far


def results_in(folder):
    """All that must not depend on whether the run was stopped, down to the files that it leaves."""
    folder = Path(folder)
    report = json.loads((folder / "report.json").read_text())
    stored = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".txt", ".png")]
    return {
        **{key: report[key] for key in ("status", "outputs", "metrics", "curves", "checks", "warnings")},
        "steps": report["steps"]["taken"],
        "files": sorted(path.name for path in folder.iterdir()),
        **{path.name: path.read_bytes() for path in stored},
    }


def run(arguments, kill_after=None):
    """Returns whether it was killed."""
    command = [sys.executable, "-m", "dynfuse.cli", "run", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            process.wait(kill_after)
        except subprocess.TimeoutExpired:
            return True
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode not in (0, 1):
        sys.exit(f"{' '.join(command)} ended with status {process.returncode}")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed on to each run.")
    parser.add_argument("spec")
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    moments, kills, failures = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as root:
        command = [options.spec, *flags, "--out"]
        run([*command, f"{root}/cold"])
        start = time.perf_counter()
        run([*command, f"{root}/unbroken"])
        seconds, unbroken = time.perf_counter() - start, results_in(f"{root}/unbroken")
        while kills < options.kills:
            out, moment = Path(tempfile.mkdtemp(dir=root), "run"), moments.uniform(0, seconds)
            if not run([*command, out], moment):
                seconds = moment
                continue
            saved = run_so_far(out / CHECKPOINT).steps if (out / CHECKPOINT).exists() else 0
            run([*command, out, "--resume"])
            resumed = results_in(out)
            differing = [key for key in unbroken | resumed if unbroken.get(key) != resumed.get(key)]
            kills, failures = kills + 1, failures + bool(differing)
            verdict = f"DIFFERS in {', '.join(differing)}" if differing else "the same bits"
            print(f"killed after {moment:.2f} s, with {saved:,} steps saved: {verdict}", flush=True)
    print(f"{kills - failures} of {kills} resumed to the bits of the unbroken run")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
