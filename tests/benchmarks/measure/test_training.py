"""The training rows, at tiny sizes."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from typer.testing import CliRunner

import dynfuse
from benchmarks import __main__ as command
from benchmarks.measure.training import session
from benchmarks.measure.training.torch_steps import LEARNING_RATE
from benchmarks.measure.workers import GpuLock
from benchmarks.publish.page import tables
from benchmarks.results import Results, Training, TrainingRun
from benchmarks.rows.torch_training import model_and_batch
from benchmarks.rows.training import TRAINING_ROWS

TINY = {"batch": 3, "width": 8, "size": 64, "depths": [1, 2, 1, 1], "precision": "f32"}
TINY |= {"length": 5, "layers": 2, "heads": 2, "head_size": 4, "vocabulary": 11}


@pytest.mark.parametrize("row", TRAINING_ROWS.values(), ids=TRAINING_ROWS)
def test_a_spec_and_its_model_take_the_same_first_step(row, tmp_path):
    params, one_step = row.own_params(TINY), tmp_path / "row.yaml"
    text = row.path.read_text().replace("steps: 200", "steps: 1")
    one_step.write_text(text.replace("include: [", f"include: [{row.path.parent}/"))
    got = dynfuse.run_reference(one_step, params=params)

    model, x, labels = model_and_batch(row.name, row.untrained(params))
    loss = cross_entropy(model(x), labels)
    loss.backward()
    torch.optim.AdamW(model.parameters(), LEARNING_RATE).step()
    assert got.pop("loss") == pytest.approx(loss.item(), rel=1e-4)
    for name, array in got.items():
        wanted = model.state_dict()[name.replace("/", ".")]
        wanted = wanted.permute(0, 2, 3, 1) if wanted.ndim == 4 else wanted
        # AdamW takes a whole step along a gradient that is only rounding, as that of the keys' bias is.
        assert np.mean(abs(array - wanted.numpy()) < LEARNING_RATE / 10) > (
            0.6 if "qkv/bias" in name else 0.98
        )


def test_a_row_is_timed_checked_and_profiled_beside_an_earlier_peer(monkeypatch, tmp_path):
    def in_this_process(jobs, *_):
        with (tmp_path / "gpu.lock").open("a") as file:
            yield from ((name, job(GpuLock(file))) for name, job in jobs.items())

    monkeypatch.setattr(session, "side_by_side", in_this_process)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    flags = f"training mlp --device cpu --steps 5 --set batch=4 --set width=8 --out {tmp_path} --profile"
    for contender in ("eager", "spec"):
        finished = CliRunner().invoke(command.app, f"{flags} --only {contender}", catch_exceptions=False)
        assert finished.exit_code == 0
    assert "TFLOP/s" in finished.output and "| 0.00% | yes |" in finished.output
    assert Results.read(tmp_path / "results.json").training["mlp on a CPU, batch=4, width=8"].ratio("spec")


@pytest.mark.parametrize(
    ("spec", "compile_losses", "fault"),
    [
        ({"losses": [2, 1.05]}, [2, 1], None),
        ({"losses": [2, 1.2]}, [2, 1], "differ from PyTorch's by 6.7%"),
        ({"losses": [2, 1.2]}, [2, 0.85], None),
        ({"losses": [2, float("nan")]}, [2, 1], "not finite"),
        ({"losses": [2, 1], "digests": ["a", "b"]}, [2, 1], "different bits"),
    ],
)
def test_only_a_run_that_follows_pytorch_and_repeats_has_a_ratio(spec, compile_losses, fault):
    runs = {
        "eager": TrainingRun(machine="card", time_us=400, losses=[2, 1]),
        "compile": TrainingRun(machine="card", time_us=200, losses=compile_losses),
        "spec": TrainingRun(machine="card", time_us=100, **spec),
    }
    row = Training(device="card", runs=runs)
    assert fault in row.fault("spec") if fault else row.fault("spec") is None
    table = tables(Results(training={"mlp on a GPU": row}))["training_gpu"]
    assert f"| mlp | 400 | 200 | 100 | {'wrong' if fault else '2.00'} |" in table
