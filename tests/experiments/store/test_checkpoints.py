"""However a run is stopped, it goes on to the bits of one that never was."""

import errno
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dynfuse.experiments.diagnose.checks import Expectations
from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.experiments.run import checkpointing
from dynfuse.experiments.store import checkpoints, folders
from dynfuse.experiments.store.checkpoints import CHECKPOINT, CheckpointFile, run_so_far
from dynfuse.pipeline import Engine, StepCounter, read_target
from dynfuse.plan.model import Choice, Origin
from dynfuse.report.progress import Bars
from dynfuse.runtime import open_device
from dynfuse.tuning import write_tuning
from tests.support.commands import python, report_in, snapshot, write
from tests.support.kills import results_in

SAVED = Path("o", CHECKPOINT)
#: Three epochs of three steps, the last of which has a smaller batch.
TRAINING = """
    params: {rate: 0.1}
    steps: {epochs: 3}
    batches: {of: [x, y], size: 4, shuffle: true, validation: 0.25}
    train: {loss: loss, optimizer: adamw, lr: $rate}
    tensors:
      x: {data: {file: x.npy}}
      y: {shape: [14], data: {random: normal}}
      w: {shape: [3], trainable: true, data: {random: normal}}
      guess: {collect: true}
      worst: {record: {every: 2}}
      loss: {metric: min}
    operators:
      - guess = sum(x * w, axis=1)
      - worst = max(guess - y)
      - loss = mean((guess - y) * (guess - y))
"""
COUNTING = """
    params: {by: 1}
    steps: 9
    tensors:
      x: {data: {file: x.npy}, next: y}
      y: {record: true}
    operators:
      - step = x * 0 + $by
      - y = x + step
"""


@pytest.fixture
def stopped(cli, monkeypatch):
    """Runs a command, and sends it a signal after the given step."""
    np.save("x.npy", np.random.default_rng(0).standard_normal((14, 3), np.float32))
    write("s.yaml", COUNTING)
    monkeypatch.setattr(StepCounter, "next_burst", lambda *_: 1)
    # Else a busy machine would add checkpoints of its own.
    monkeypatch.setattr(checkpointing, "_interval", lambda *_: np.inf)

    def run(after, flags="", number=signal.SIGINT):
        def step(bars, label, done, total):
            if (label, done) == ("Steps", after):
                signal.raise_signal(number)

        with monkeypatch.context() as patched:
            patched.setattr(Bars, "step", step)
            done = cli(f"run s.yaml --out o {flags}")
        assert done.status == 130, done
        return done

    # A shell starts a background job with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run
    signal.signal(signal.SIGINT, handler)


def assert_resumes(cli, after, flags=""):
    resumed = cli(f"run s.yaml --out o --resume {flags}")
    assert f"went on after step {after}" in resumed.out, resumed
    assert report_in("o")["steps"]["resumed_after"] == after
    assert cli(f"run s.yaml --out unbroken {flags}").status == resumed.status
    assert results_in("o") == results_in("unbroken")
    return resumed


def test_training_is_stopped_at_every_step_and_ends_with_the_same_bits(cli, stopped):
    write("s.yaml", TRAINING)
    for step in range(1, 10):
        done = stopped(step, "--resume", (signal.SIGINT, signal.SIGTERM)[step % 2])
        assert run_so_far(SAVED).steps == step
    assert f"9 steps in {SAVED}; to go on, repeat the command with --resume" in done.err
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_resumes(cli, 9)
    assert report_in("o")["curves"]["loss"]["validation"] and not SAVED.exists()


@pytest.mark.parametrize("after", [1, 2, 3])
def test_states_that_change_shape_and_until_are_resumed(cli, stopped, after):
    write(
        "s.yaml",
        """
        steps: {count: 9, until: large}
        tensors:
          x: {dtype: bf16, data: {values: [1, 2, 3]}, next: y}
          odd: {shape: [], dtype: bool, next: even}
          y: {record: true}
          large: {}
        operators:
          - y = sum(x, keepdims=true) * 2
          - even = odd == false
          - large = sum(y) > 40
        """,
    )
    stopped(after)
    assert_resumes(cli, after)
    assert np.load("o/outputs.npz")["y"].tolist() == [[12], [24], [48]]


def test_a_text_is_printed_whole_though_it_was_stopped_within_a_character(cli, stopped):
    write(
        "s.yaml",
        f"""
        steps: 6
        tensors:
          ids: {{dtype: i64, constant: true, data: {{values: {list("a😀b".encode())}}}}}
          position: {{shape: [], dtype: i64, next: following}}
          letter: {{record: true, show: {{text: bytes}}}}
        operators: ['letter = ids[position]', following = position + 1]
        """,
    )
    assert stopped(3).out == "a\n\n"
    assert assert_resumes(cli, 3).out.startswith("a😀b\n\n")


def test_a_run_that_diverges_after_it_is_resumed_names_the_same_step(cli, stopped):
    write("s.yaml", TRAINING.replace("adamw", "sgd").replace("0.1", "1e6"))
    stopped(2)
    assert assert_resumes(cli, 2).status == 1
    assert report_in("o")["departure"] == report_in("unbroken")["departure"]


@pytest.mark.parametrize(("first", "second"), [("--tuning t.json", ""), ("", "--tuning t.json --tune")])
def test_the_first_process_decides_the_target_and_the_tilings(cli, stopped, first, second):
    write(
        "s.yaml",
        "steps: 3",
        "tensors: {x: {shape: [40000], data: {random: normal}}, s: {data: {values: 1}, next: t}}",
        "operators: [t = sum(sin(x * s))]",
    )
    engine = Engine(open_device(os.environ["DYNFUSE_DEVICE"]), read_target("portable"))
    (kernel,) = engine.plan(jobs_of(Path("s.yaml"), Overrides())[0].resolve()).kernels
    assert kernel.candidates[-1] != kernel.candidates[0]
    write_tuning(Path("t.json"), {kernel.key: Choice(kernel.candidates[-1], Origin.TUNED)}, "")
    stopped(1, f"--target portable {first}")
    assert cli(f"run s.yaml --out o --resume {second}").status == 0
    assert cli(f"run s.yaml --out unbroken --target portable {first}").status == 0
    assert results_in("o") == results_in("unbroken")
    assert report_in("o")["kernels"][0]["configuration"] == kernel.candidates[-1 if first else 0]


def rewrite(**changes):
    file = CheckpointFile(SAVED, jobs_of(Path("s.yaml"), Overrides())[0].resolve(), pytest.fail)
    saved = file.read()
    file.write(replace(saved, run=saved.run.model_copy(update=changes)))


def test_another_device_is_named_however_often_the_run_is_resumed(cli, stopped):
    stopped(2)
    rewrite(lock=run_so_far(SAVED).lock.model_copy(update={"device": "abacus"}))
    stopped(5, "--resume")
    (warning,) = cli("run s.yaml --out o --resume --json").json["warnings"]
    assert warning.startswith("after step 2 ") and "device differs" in warning and "'abacus'" in warning


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (None, "--set by=2", "other params: 'by' was 1, and is 2"),
        (None, "--steps 12", "it differs in 'steps'"),
        (None, "--no-fuse", "it differs in 'options'"),
        (lambda: write("s.yaml", COUNTING.replace("x + step", "x - step")), "", "it differs in 'operators'"),
        (lambda: np.save("x.npy", np.load("x.npy")[::-1]), "", "other data: that of 'x' has changed"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_and_kept(cli, stopped, change, flags, cause):
    stopped(2)
    before = SAVED.read_bytes()
    if change:
        change()
    done = cli(f"run s.yaml --out o --resume {flags}")
    assert (done.status, f"{SAVED}: error" in done.err, cause in done.err) == (2, True, True), done
    assert SAVED.read_bytes() == before


def test_labels_expectations_and_the_place_of_the_project_may_change(cli, stopped, monkeypatch):
    stopped(2)
    write("s.yaml", "name: other\ndescription: new\nexpect: {max_kernels: 5}", COUNTING)
    Path("moved").mkdir()
    for name in ("s.yaml", "x.npy", "o"):
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    assert_resumes(cli, 2, "--check --set by=1")


def test_expected_files_that_are_yet_to_be_recorded_do_not_stop_a_save(cli, stopped):
    write("s.yaml", COUNTING, "expect: {tensors: {x: {file: expected.npy}}}")
    stopped(2, "--update-expected")
    assert run_so_far(SAVED).steps == 2


def test_any_damage_is_refused_by_name(cli, stopped):
    stopped(2)
    whole = SAVED.read_bytes()
    for damaged in (
        b"",
        whole[:100],
        whole[:-1],
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole.replace(rb"steps\":2", rb"steps\":3"),
        whole.replace(b'"F32"', b'"I32"'),
        whole.replace(b"state/x", b"state/z"),
    ):
        SAVED.write_bytes(damaged)
        done = cli("run s.yaml --out o --resume")
        assert (done.status, f"{SAVED}: error" in done.err, "is damaged" in done.err) == (2, True, True), done
    done = cli("run s.yaml --out o")
    assert (done.status, "is damaged" in done.err, SAVED.exists()) == (0, True, False)


@pytest.mark.parametrize("flags", ["--resume", ""])
def test_a_later_format_is_neither_read_nor_replaced(cli, stopped, flags):
    stopped(2)
    with safe_open(SAVED, "numpy") as file:
        arrays, metadata = load_file(SAVED), file.metadata()
    save_file(arrays, "later", metadata | {"dynfuse_checkpoint": "2"})
    Path("later").replace(SAVED)
    done = cli(f"run s.yaml --out o {flags}")
    assert (done.status, "has format 2" in done.err, SAVED.exists()) == (2, True, True)


def test_without_resume_only_a_short_run_is_replaced(cli, stopped):
    stopped(2)
    rewrite(seconds=7200)
    done = cli("run s.yaml --out o")
    assert (done.status, "2 steps, which took 120.0 minutes" in done.err) == (2, True)
    stopped(3, "--resume")
    assert run_so_far(SAVED).seconds > 7200
    rewrite(seconds=1)
    done = cli("run s.yaml --out o --set by=2 --json")
    assert (done.json["steps"]["resumed_after"], "starts again" in done.err) == (None, True)
    assert not SAVED.exists()


def test_a_checkpoint_neither_spoils_a_finished_run_nor_passes_for_one(cli, stopped):
    stopped(2)
    assert "no finished run" in cli("compare o o").err
    cli("run s.yaml --out o --resume")
    finished = snapshot("o")
    stopped(2, "--set by=2")
    assert snapshot("o").items() > finished.items()
    assert "had finished" in cli("run s.yaml --out o --resume").out and SAVED.exists()
    stopped(2)
    assert "had finished" in cli("run s.yaml --out o --resume").out
    assert snapshot("o") == finished


def test_a_sweep_goes_on_within_the_point_that_was_stopped(cli, stopped):
    stopped(4, "--sweep by=1,2")
    assert not Path("o/summary.csv").exists()
    assert "s by=1 went on after step 4" in cli("run s.yaml --out o --sweep by=1,2 --resume").out
    cli("run s.yaml --out unbroken --sweep by=1,2")
    assert cli("compare o unbroken --rtol 0 --atol 0").status == 0


def test_both_runs_of_keep_have_a_checkpoint(cli, stopped, monkeypatch):
    def check(*arguments, original=Expectations.check):
        if len([*Path("o").iterdir()]) == 2:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(checkpointing, "_interval", lambda *_: 0)
        patched.setattr(Expectations, "check", check)
        assert cli("run s.yaml --out o --keep step --check").status == 130
    assert [run_so_far(path).steps for path in Path("o").iterdir()] == [9, 9]
    assert_resumes(cli, 9, "--keep step --check")


def test_a_full_disk_loses_neither_the_earlier_checkpoint_nor_the_run(cli, stopped, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    stopped(2)
    before = snapshot("o")
    with monkeypatch.context() as patched:
        patched.setattr(checkpointing, "_interval", lambda *_: 0)
        patched.setattr(checkpoints, "flush_to_disk", full)
        patched.setattr(folders, "write_npz", full)
        done = cli("run s.yaml --out o --resume")
    assert (done.status, done.err.count("is not saved"), "steps    9" in done.out) == (2, 1, True)
    assert snapshot("o") == before
    assert_resumes(cli, 2)


@pytest.mark.parametrize(
    ("victim", "calls", "after"), [("checkpoints.flush_to_disk", 7, 3), ("folders.write_npz", 1, 9)]
)
def test_a_kill_while_writing_leaves_a_whole_checkpoint_and_later_no_trace(
    cli, stopped, victim, calls, after
):
    write(
        "killed.py",
        f"""
        import itertools, os, signal
        from dynfuse.cli.app import run_main
        from dynfuse.experiments.run import checkpointing
        from dynfuse.experiments.store import checkpoints, folders

        checkpointing._interval = lambda *_: 0
        checkpointing.StepCounter.next_burst = lambda *_: 1
        calls = itertools.count(1)
        {victim} = lambda *_: next(calls) == {calls} and os.kill(os.getpid(), signal.SIGKILL)
        run_main(["s.yaml", "--out", "o"])
        """,
    )
    assert python("killed.py").status == -signal.SIGKILL
    assert len([*Path("o").glob(".partial-*")]) == 1
    assert_resumes(cli, after)


@pytest.mark.parametrize("save_seconds", [0.001, 0.5, 10])
def test_saves_come_within_each_minute_and_take_a_small_share(save_seconds):
    elapsed, intervals = 0, []
    while elapsed < 600:
        intervals.append(checkpointing._interval(elapsed, save_seconds))
        elapsed += intervals[-1] + save_seconds
    assert max(intervals) + save_seconds < 60
    assert len(intervals) * save_seconds < (0.02 if save_seconds < 1 else 0.2) * elapsed
