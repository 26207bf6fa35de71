"""Wrote run/, by Ctrl-C in the last epoch. It is kept as a record: never run it again."""

import signal

from dynfuse.cli.app import run_main
from dynfuse.pipeline import StepCounter
from dynfuse.report.progress import Bars

StepCounter.next_burst = lambda *_: 1
Bars.step = lambda bars, label, done, total: (
    (label, done) == ("Steps", 7) and signal.raise_signal(signal.SIGINT)
)
run_main(["model.yaml", "--device", "cpu", "--target", "portable", "--out", "run"])
