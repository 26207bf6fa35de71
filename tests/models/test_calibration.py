"""A model with `bits=4` fits its weights to its activations, and remembers how."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dynfuse
from dynfuse.graph import Stage
from dynfuse.models import calibration, plans
from dynfuse.models.checkpoint import open_checkpoint
from dynfuse.models.settings import ModelSettings
from dynfuse.pipeline import Engine, plan_without_device
from dynfuse.runtime import open_device
from dynfuse.target import TargetName, typical_target
from tests.support.checkpoints import START, log_probabilities, save_checkpoint

PROMPTS = [f"{number} words that the calibration never saw." for number in range(8)]


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_loud_columns(weights):
    """It computes the same, but a few activations are large, as they are in a trained model."""
    for norm, readers in (("input", ("q_", "k_", "v_")), ("post_attention", ("gate_", "up_"))):
        weights[f"model.layers.0.{norm}_layernorm.weight"][::16] *= 30
        for name, weight in weights.items():
            if name.split(".")[-2].startswith(readers):
                weight[:, ::16] /= 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)
    edit_weights(folder, with_loud_columns)
    return folder


def measured(folder):
    checkpoint = open_checkpoint(folder)
    params = {**checkpoint.params, "bits": 4, "precision": "f32"}
    return plans.measured_calibration(checkpoint, params, Engine(open_device("cpu")))


def test_calibration_brings_the_answers_closer_to_those_of_transformers(folder, monkeypatch):
    def error():
        model = dynfuse.LanguageModel(folder, batch=4, context=64, bits=4, precision="f32", device="cpu")
        misses = []
        for prompt, completion in zip(PROMPTS, model.generate(PROMPTS, new_tokens=8), strict=True):
            ids, tokens = [START, *prompt.encode()], completion.tokens
            wanted = log_probabilities(folder, ids + tokens)[len(ids) - 1 : -1]
            misses += list(wanted[range(len(tokens)), tokens] - completion.log_probabilities)
        return np.sqrt(np.mean(np.square(misses)))

    calibrated = error()
    monkeypatch.setattr(calibration, "_factors_and_importance", lambda x: (np.ones(len(x)),) * 2)
    assert calibrated < error() / 3


def test_it_is_measured_once_for_the_same_contents(folder, tmp_path, monkeypatch):
    measured(folder)
    calls, measure = [], calibration._measure
    monkeypatch.setattr(calibration, "_measure", lambda *given: calls.append(given) or measure(*given))
    copy = shutil.copytree(folder, tmp_path / "copy")
    measured(copy)
    assert not calls

    edit_weights(copy, lambda weights: weights["model.embed_tokens.weight"].fill(np.inf))
    with pytest.raises(
        dynfuse.SpecError, match=r"can't be calibrated, since the input of '.*' is not finite"
    ):
        measured(copy)


@pytest.mark.parametrize(
    ("family", "target", "batch"),
    [
        *((family, "cpu", 32) for family in ("gemma3_text", "gpt2", "qwen3_moe")),
        ("llama", "wgmma", 1),
        ("llama", "wgmma", 32),
    ],
)
def test_its_factors_cost_no_kernel(family, target, batch, tmp_path):
    checkpoint, target = (
        open_checkpoint(save_checkpoint(tmp_path, family)),
        typical_target(TargetName(target)),
    )
    four, eight = (
        plans.Plans(checkpoint, ModelSettings(batch, 64, bits), target, builds=False) for bits in (4, 8)
    )
    assert any(name.endswith("/factors") for name in four.decoding.spec.graph.constants)
    kernels = [
        plan_without_device(each.decoding.spec, target).stage_kernels(Stage.RUN) for each in (four, eight)
    ]
    assert len(kernels[0]) == len(kernels[1])
