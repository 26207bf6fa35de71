"""gpt.yaml learns a text, and gpt_write.yaml writes from the weights that it saves."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import dynfuse
from tests.support.specs import SPECS

GPT, WRITE = SPECS / "examples" / "gpt.yaml", SPECS / "examples" / "gpt_write.yaml"
SMALL = {"layers": 1, "heads": 1, "length": 16}
#: What follows an "at" or a space depends on the bytes before it.
SENTENCE = "the cat sat. "


def test_it_learns_a_sentence_and_goes_on_with_it(cli):
    Path("a.txt").write_text(SENTENCE * 44)
    sizes = [f"--set={name}={value}" for name, value in SMALL.items()]
    training = cli("run --input text=a.txt --set steps=200 --set rate=0.02 --out o", GPT, *sizes)
    assert training.status == 0, training.err
    writing = SMALL | {"trained": str(Path("o").absolute()), "new_bytes": 26, "temperature": 0}
    drawn = dynfuse.run_reference(WRITE, {}, writing | {"prompt": SENTENCE * 2})["drawn"]
    assert bytes(drawn.ravel().tolist()).decode() == SENTENCE * 2


def test_bytes_are_drawn_as_the_softmax_says(tmp_path):
    # Without layers, and with every row of the table along one axis, the logits are the same in each step.
    table = np.zeros((256, 32), np.float32)
    table[:, 0] = 1e-1
    table[:3, 0] = [1, 0.9, 0.8]
    save_file({"table": table}, tmp_path / "weights.safetensors")
    params = SMALL | {"trained": str(tmp_path), "layers": 0, "new_bytes": 500, "temperature": 0.5}
    params |= {"prompt": "\1"}
    counts = np.bincount(dynfuse.run_reference(WRITE, {}, params)["drawn"].ravel(), minlength=256)
    chances = np.exp(table[:, 0] * np.sqrt(32) / 0.5)
    wanted = 500 * chances[:3] / chances.sum()
    assert (np.abs(counts[:3] - wanted) < 3 * np.sqrt(wanted)).all()


@pytest.mark.networks
def test_it_learns_alice(cli):
    done = cli("run --json --no-save", GPT)
    # The best table of each byte's chances after the byte before it has a loss of 2.4.
    assert done.json["metrics"]["loss"]["validation"] < 1.7
