import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.__main__ import app
from benchmarks.measure.generation.sizes import Model
from benchmarks.publish.page import batches_table
from benchmarks.results import Machine, Peers, Results, Run
from benchmarks.rows.batches import BATCH_ROWS

torch = pytest.importorskip("torch")

MODEL = {"layers": 1, "width": 64, "heads": 2, "key_heads": 1, "hidden_width": 64, "vocabulary": 320}


def test_the_peer_gives_the_reference_token_from_a_prompt_and_from_its_cache():
    from torch.nn.attention import SDPBackend

    from benchmarks.measure.batches.peer import decoder
    from benchmarks.measure.generation.checkpoint import Checkpoint
    from benchmarks.measure.generation.steps import check_generated

    checkpoint = Checkpoint.draw(Model(**MODEL | {"layers": 2}))
    prompts = np.random.default_rng(0).integers(320, size=(8, 12))
    step = decoder(checkpoint, 8, 12, lambda function: function)
    for tokens in prompts, prompts[:, -1:]:
        got = step(torch.from_numpy(tokens), SDPBackend.FLASH_ATTENTION)
        assert check_generated(checkpoint, prompts, got.numpy()[:, None]) < 0.5


def test_a_row_is_checked_timed_and_profiled(tmp_path):
    pytest.importorskip("tokenizers")
    sizes = [f"--set={name}={size}" for name, size in (MODEL | {"keys": 40, "batch": 3}).items()]
    arguments = ["batches", "1b_4bit_b32", "--device=cpu", "--no-peers", f"--out={tmp_path}", *sizes]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    run = Results.read(tmp_path / "results.json").batches["1b_4bit_b32"]
    assert run.time_us > 0
    assert run.error_share < 0.5
    assert "attention" in (tmp_path / "details.txt").read_text()


def test_a_newer_run_keeps_the_peers_of_its_own_device():
    def results(device, time_us, peers):
        machine = Machine(device=device, platform="", driver="", cores=1, versions={})
        runs = {name: Run(machine=machine.name, time_us=time_us, peers=peers) for name in BATCH_ROWS}
        return Results(machines={machine.name: machine}, batches=runs)

    merged = results("card", 100, Peers(device="card", times={"compile": 200}))
    merged.merge(results("card", 50, None))
    assert "| **geometric mean** |  |  |  | **4.00** |" in batches_table(merged.batches)
    merged.merge(results("another", 50, None))
    assert "mean" not in batches_table(merged.batches)
