"""Specs that train, on the command line."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.commands import report_in, write

MODEL = """
    tensors:
      b: {shape: [], trainable: true, data: {fill: 1}}
      loss: {}
    blocks:
      offset:
        inputs: [x]
        tensors: {w: {trainable: true, data: {values: [1, 3]}}}
        operators: [y = x + w]
        output: y
    operators:
      - shifted = offset(b)
      - loss = sum(shifted * shifted)
"""
TRAIN = """
    include: model.yaml
    params: {rate: 0.125}
    train: {loss: loss, optimizer: sgd, lr: $rate}
"""
#: After one step, and after two.
ONCE, TWICE = {"b": -0.5, "shifted/w": [0.5, 2]}, {"b": -0.875, "shifted/w": [0.5, 1.625]}


@pytest.fixture(autouse=True)
def model(cli):
    write("model.yaml", MODEL)


def weights_in(folder):
    return {name: array.tolist() for name, array in load_file(Path(folder, "weights.safetensors")).items()}


def test_the_saved_weights_serve_the_model_without_train(cli):
    assert cli("run --repeat 1 --no-save --out trained", write("train.yaml", TRAIN)).status == 0
    assert weights_in("trained") == ONCE
    assert report_in("trained")["training"]["trainable"] == ["b", "shifted/w"]
    use = write(
        "use.yaml", "include: model.yaml", "weights: {file: trained/weights.safetensors, strict: true}"
    )
    assert cli("run --repeat 1 --out used", use).status == 0
    assert np.load("used/outputs.npz")["loss"] == 2.25
    assert not Path("used/weights.safetensors").exists()


def test_a_run_may_go_on_from_its_own_folder_and_its_lock_still_repeats_it(cli):
    cli("run --repeat 1 --out trained", write("train.yaml", TRAIN))
    more = write("more.yaml", TRAIN, "weights: trained/weights.safetensors")
    assert cli("run --repeat 1 --out trained", more).status == 0
    assert weights_in("trained") == TWICE
    assert cli("run trained/spec.lock.yaml --repeat 1 --out trained").status == 0
    assert weights_in("trained") == TWICE and not report_in("trained")["warnings"]


def test_a_lock_keeps_a_weight_that_was_replaced_and_a_gradient_that_was_kept(cli):
    save_file({"b": np.array(7, np.float32), "shifted/w": np.float32([1, 3])}, "start.safetensors")
    np.save("b.npy", np.float32(1))
    spec = write("train.yaml", TRAIN, "weights: start.safetensors")
    assert cli("run --repeat 1 --input b=b.npy --keep train/gradient/b --out first", spec).status == 0
    assert cli("run first/spec.lock.yaml --repeat 1 --out second").status == 0
    assert weights_in("first") == weights_in("second") == ONCE
    assert np.load("second/outputs.npz")["train/gradient/b"] == 12


def test_someone_elses_weights_are_not_replaced(cli):
    write("out/weights.safetensors", "precious")
    finished = cli("run --out out", write("train.yaml", TRAIN))
    assert finished.status == 2 and "will not replace it" in finished.err


def test_explain_shows_what_train_becomes(cli):
    spec = write("train.yaml", TRAIN.replace("lr:", "momentum: 0.5, clip: 2, lr:"))
    shown = " ".join(cli("explain --target portable", spec).out.split())
    assert "g = grad(loss, w), clipped to a norm of 2; w <- sgd(w, g, lr=0.125 momentum=0.5" in shown
    assert "b: f32[] <- train/sgd/b," in shown and "train/sgd/b/direction/0/velocity: f32[]" in shown
