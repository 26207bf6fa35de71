"""Checkpoints in fp8 and int8 round their weights and activations as their own libraries do."""

import json
import shutil
from functools import reduce

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dynfuse
from dynfuse.errors import SpecError
from dynfuse.graph import Stage
from dynfuse.models.checkpoint import open_checkpoint
from dynfuse.plan import Planner
from dynfuse.spec import Definition, read_document
from dynfuse.target import TargetName, typical_target
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.coded_checkpoints import save_compressed, save_in_fp8_blocks, with_narrow_sums

ROWS, LENGTH = 9, 4
TOKENS = np.random.default_rng(0).integers(0, 256, (ROWS, LENGTH))
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}


def by_input(name):
    return {"o": 0.005, "down": 0.01}.get(name.split(".")[-1].removesuffix("_proj"), 0.007)


def judged(model, tokens):
    with torch.no_grad():
        return model(torch.from_numpy(np.array(tokens))).logits.log_softmax(-1).numpy()


def assert_matches(folder, model):
    """A value near a tie may round either way, which changes all of its row. So most rows must match."""
    checkpoint = open_checkpoint(folder)
    params = {**checkpoint.params, "precision": "f32", "context": 32, "pool": ROWS}
    inputs = {"tokens": TOKENS, "starts": np.zeros(ROWS, np.int64), "last": np.full(ROWS, LENGTH - 1)}
    inputs["pages"] = np.arange(ROWS, dtype=np.int32)[:, None]
    logits = dynfuse.run_reference(checkpoint.spec, inputs, params=params)["logits"]
    got = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    errors = np.abs(got - judged(model, TOKENS)[:, -1]).max(axis=1)
    assert np.median(errors) < 1e-4 and errors.max() < 0.5, errors


def step_of(folder, rows, length):
    checkpoint = open_checkpoint(folder)
    params = {**checkpoint.params, "rows": rows, "length": length, "context": 64}
    return Definition(read_document(checkpoint.spec), params).resolve()


@pytest.mark.parametrize(("family", "block"), [("qwen3", (32, 32)), ("qwen3_moe", (16, 32))])
def test_the_blocks_of_transformers(family, block, tmp_path):
    assert_matches(tmp_path, save_in_fp8_blocks(save_checkpoint(tmp_path, family), block))


@pytest.mark.parametrize(
    ("family", "preset", "changes"),
    [
        ("llama", "FP8_DYNAMIC", {}),
        ("gemma3_text", "FP8", {"input_scale": by_input}),
        ("qwen2", "FP8", {"input_scale": lambda name: sum(name.encode()) % 7 / 500 + 0.004}),
        ("mistral", "W8A8", {}),
        ("llama", "FP8_DYNAMIC", {"input_activations": None}),
        (
            "llama",
            "FP8_BLOCK",
            {"weights": {"block_structure": [16, 32]}, "input_activations": {"group_size": 32}},
        ),
    ],
)
def test_the_schemes_of_compressed_tensors(family, preset, changes, tmp_path):
    assert_matches(tmp_path, save_compressed(save_checkpoint(tmp_path, family), preset, **changes))


@pytest.mark.parametrize(("preset", "changes"), [("FP8", {"input_scale": by_input}), ("FP8_DYNAMIC", {})])
def test_a_prompt_multiplies_codes_and_decoding_streams_them(preset, changes, tmp_path):
    save_compressed(save_checkpoint(tmp_path, **WIDE), preset, **changes)
    for rows, length, kind, count in [(8, 32, "math=e4m3", 7), (32, 1, "skinny", 4), (1, 1, "skinny", 4)]:
        plan = Planner(step_of(tmp_path, rows, length).graph, typical_target(TargetName.WGMMA)).plan()
        kernels = [each for each in plan.stage_kernels(Stage.RUN) if "u8[" in each.key]
        products = [each for each in kernels if each.schedule.family == "contraction"]
        assert [kind in f"{each.key} {each.schedule}" for each in products] == [True] * count
        prepared = (name for each in plan.stage_kernels(Stage.PREPARE) for name in each.results)
        assert all(plan.buffers[name].tensor.size < 256 * 128 for name in prepared)


@pytest.mark.long
@pytest.mark.parametrize(("precision", "typical_error"), [("f32", 1e-3), ("bf16", 0.1)])
def test_a_model_in_fp8_generates(precision, typical_error, placement, tmp_path):
    """In bf16, many activations round to other codes than the judge's do."""
    if placement["target"] != ("mma" if placement["device"] == "gpu" else "cpu"):
        pytest.skip("a model takes its device's own target")
    if placement["device"] != "gpu" and precision != "f32":
        pytest.skip("f32 is the stricter test of a CPU's kernels")
    judge = save_in_fp8_blocks(save_checkpoint(tmp_path, **WIDE), (128, 128))
    batch = 8 if placement["device"] == "gpu" else 1
    model = dynfuse.LanguageModel(tmp_path, batch, 32, precision=precision, device=placement["device"])
    completions = model.generate(TOKENS, new_tokens=3)
    assert model.generate(TOKENS[-1:], new_tokens=3) == completions[-1:]
    want = _judged_completions(judge, completions)
    errors = np.abs(np.concatenate([each.log_probabilities for each in completions]) - want)
    if placement["device"] == "gpu":  # Its narrow sums change some codes, as they would the judge's own.
        strayed = _judged_completions(with_narrow_sums(judge), completions)
        typical_error = max(typical_error, 2 * np.median(np.abs(strayed - want)))
    assert np.median(errors) < typical_error and max(errors) < 0.5


def _judged_completions(judge, completions):
    def own(prompt, tokens):
        return judged(judge, [[*prompt, *tokens]])[0, LENGTH - 1 :][range(len(tokens)), tokens]

    return np.concatenate(
        [own(prompt, each.tokens) for prompt, each in zip(TOKENS, completions, strict=True)]
    )


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("compressed"), num_hidden_layers=1)
    save_compressed(folder, "FP8")
    return folder


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("format", "pack-quantized", "'quantization_config.format' is 'pack-quantized'"),
        ("kv_cache_scheme", {"num_bits": 8}, "'quantization_config.kv_cache_scheme' is"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "'sparse-24-bitmask'"),
        ("config_groups.group_0.weights.num_bits", 4, "weights.num_bits' is 4"),
        ("config_groups.group_0.weights.strategy", "group", "weights.strategy' is 'group'"),
        ("config_groups.group_0.input_activations.symmetric", False, "symmetric' is False"),
        (
            "config_groups.group_0.input_activations.dynamic",
            True,
            "dynamic activations with the strategy 'tensor'",
        ),
        ("config_groups.group_0.input_activations.type", "int", "whose 'type' differs"),
        ("config_groups.other", {"weights": {"strategy": "channel"}}, "with different schemes"),
        ("quant_method", "fp8", "it has '.*weight_scale', but only the scales NAME_proj.weight_scale_inv"),
    ],
)
def test_other_schemes_are_refused_by_name(path, value, cause, compressed, tmp_path):
    config = json.loads((compressed / "config.json").read_text())
    *outer, key = ["quantization_config", *path.split(".")]
    reduce(dict.__getitem__, outer, config)[key] = value
    edit_json(shutil.copytree(compressed, tmp_path / "copy") / "config.json", **config)
    with pytest.raises(SpecError, match=cause):
        open_checkpoint(tmp_path / "copy")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("mlp.up_proj.weight_scale", None, "no '.*up_proj.weight_scale'; quantising only some layers"),
        (
            "mlp.up_proj.weight",
            torch.zeros(96, 64, dtype=torch.int8),
            "should be a matrix of e4m3, but is i8",
        ),
        ("mlp.up_proj.weight", torch.zeros(96, 64).to(torch.float8_e5m2), "F8_E5M2, which is not supported"),
        ("mlp.up_proj.input_scale", torch.zeros(1), "input_scale' should be one positive number"),
    ],
)
def test_entries_that_do_not_fit_the_scheme_are_refused(key, value, cause, compressed, tmp_path):
    path = shutil.copytree(compressed, tmp_path / "copy") / "model.safetensors"
    entries = load_file(compressed / path.name) | {f"model.layers.0.{key}": value}
    save_file({name: each for name, each in entries.items() if each is not None}, path)
    with pytest.raises(SpecError, match=cause):
        open_checkpoint(path.parent)


@pytest.mark.parametrize("dtype", ["u8", "f32"])
def test_an_entry_of_8_bit_floats_gives_its_codes_unless_floats_are_declared(dtype, tmp_path):
    values = torch.tensor([0.5, -448, 2**-9]).to(torch.float8_e4m3fn)
    save_file({"w": values}, tmp_path / "w.safetensors")
    data = {"file": str(tmp_path / "w.safetensors")}
    spec = {"tensors": {"w": {"dtype": dtype, "data": data}, "y": {}}, "operators": ["y = identity(w)"]}
    want = values.view(torch.uint8) if dtype == "u8" else values.float()
    np.testing.assert_array_equal(dynfuse.run_reference(spec)["y"], want)
