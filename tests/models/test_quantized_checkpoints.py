"""GGUF, GPTQ and AWQ models give the log-probabilities that transformers gives for their widened weights."""

import json

import numpy as np
import pytest

import dynfuse
from dynfuse.errors import SpecError
from dynfuse.models.checkpoint import open_checkpoint
from tests.support.byte_tokenizer import END
from tests.support.checkpoints import START, log_probabilities, save_checkpoint
from tests.support.quantized_checkpoints import save_as_gguf, save_with_quantized_layers
from tests.support.quantized_files import write_gguf
from tests.support.specs import read

PAGE = 32
TOKENS = np.random.default_rng(0).integers(0, 256, 2 * PAGE)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": None,
    "query_pre_attn_scalar": 32,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GGUF_MODELS = {
    "llama": WIDE | {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "attention_bias": True},
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {},
    "qwen3_moe": {},
    "gemma3_text": GEMMA,
    "gpt2": {},
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}


def k_mixture(name):
    """As in a Q4_K_M file, with Q5_K too."""
    return {"attn_v": "Q6_K", "ffn_down": "Q5_K", "output": "Q6_K"}.get(name.split(".")[-2], "Q4_K")


def narrow_mixture(name):
    types = {"token_embd": "Q8_0", "position_embd": "F16", "attn_output": "Q5_0", "attn_v": "BF16"}
    return types.get(name.split(".")[-2], "Q4_0" if "up" in name else "Q4_1")


def assert_matches(quantized, original):
    checkpoint = open_checkpoint(quantized)
    params = {**checkpoint.params, "precision": "f32", "context": 2 * PAGE}
    inputs = {"tokens": TOKENS.reshape(2, PAGE), "starts": np.array([0, PAGE]), "last": np.array([7, 31])}
    inputs["pages"] = np.array([[1, 0], [1, 0]], np.int32)
    logits = dynfuse.run_reference(checkpoint.spec, inputs, params=params)["logits"]
    got = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    np.testing.assert_allclose(got, log_probabilities(original, TOKENS)[[7, 63]], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", GGUF_MODELS)
def test_each_architecture_of_gguf(family, tmp_path):
    save_checkpoint(tmp_path, family, **GGUF_MODELS[family])
    path = save_as_gguf(tmp_path, tmp_path / "m.gguf", k_mixture if family == "llama" else narrow_mixture)
    assert_matches(path, tmp_path)


@pytest.mark.parametrize(
    ("family", "quantization", "shards"),
    [("llama", GPTQ | {"desc_act": True}, 3), ("qwen3_moe", GPTQ | {"sym": True}, 1), ("qwen2", AWQ, 2)],
)
def test_gptq_and_awq(family, quantization, shards, tmp_path):
    original = save_checkpoint(tmp_path / "original", family)
    assert_matches(save_with_quantized_layers(original, tmp_path / "copy", quantization, shards), original)


@pytest.mark.parametrize("kind", ["gguf", "gptq"])
def test_a_quantised_model_generates(kind, placement, tmp_path):
    if placement["target"] != ("mma" if placement["device"] == "gpu" else "cpu"):
        pytest.skip("a model takes its device's own target")
    if kind == "gptq" and placement["device"] != "gpu":
        pytest.skip("the tests of its layers cover it on a CPU")
    original = save_checkpoint(tmp_path / "original", "llama", num_hidden_layers=1, **WIDE)
    if kind == "gguf":
        path = save_as_gguf(original, tmp_path / "m.gguf", k_mixture)
    else:
        path = save_with_quantized_layers(original, tmp_path / "copy", GPTQ | {"desc_act": True})
    model = dynfuse.LanguageModel(path, batch=1, context=64, precision="f16", device=placement["device"])
    (completion,) = model.generate(["Some text."], new_tokens=6)
    prompt = [START, *b"Some text."]
    want = log_probabilities(original, [*prompt, *completion.tokens])[len(prompt) - 1 :]
    np.testing.assert_allclose(completion.log_probabilities, want[range(6), completion.tokens], atol=0.03)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("original"), num_hidden_layers=1)


def test_a_gguf_file_has_its_chat_template_and_stop_tokens(original, tmp_path):
    path = save_as_gguf(original, tmp_path / "m.gguf", metadata={"tokenizer.ggml.eot_token_id": 10})
    checkpoint, messages = open_checkpoint(path), [{"role": "user", "content": "Grüße"}]
    assert checkpoint.encode(messages) == open_checkpoint(original).encode(messages)
    assert checkpoint.stop_tokens == (END, 10)
    assert (checkpoint.context, checkpoint.address) == (512, str(path))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"llama.block_count": ...}, "'llama.block_count' is missing"),
        ({"llama.block_count": 2**20}, "'llama.block_count' is 1,048,576, but there are 12 tensors"),
        ({"llama.expert_count": 8}, "'llama.expert_count' is 8, which is not implemented"),
        ({"llama.rope.dimension_count": 8}, "'llama.rope.dimension_count' is 8, which is not implemented"),
        ({"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}, "'longrope'"),
        ({"tokenizer.chat_template": 3}, "'tokenizer.chat_template' should be a text"),
        ({"tokenizer.ggml.pre": "falcon"}, "'tokenizer.ggml.pre' is 'falcon', which is not one of"),
    ],
)
def test_metadata_that_is_not_implemented_is_refused(metadata, cause, original, tmp_path):
    with pytest.raises(SpecError, match=f"m.gguf.*{cause}"):
        open_checkpoint(save_as_gguf(original, tmp_path / "m.gguf", metadata=metadata))


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(SpecError, match="the architecture 'mamba' is not one of llama, "):
        open_checkpoint(write_gguf(tmp_path / "m.gguf", {}, "mamba"))


def test_another_method_is_refused_before_the_weights_are_needed(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "bitsandbytes"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpecError, match=r"'quantization_config.quant_method' is 'bitsandbytes'"):
        open_checkpoint(tmp_path)


def test_experts_with_act_order_are_refused(tmp_path):
    original = save_checkpoint(tmp_path / "original", "qwen3_moe", num_hidden_layers=1)
    with pytest.raises(SpecError, match="use act-order"):
        assert_matches(
            save_with_quantized_layers(original, tmp_path / "copy", GPTQ | {"desc_act": True}), None
        )


def test_files_on_the_hub_come_from_one_commit(original, tmp_path, monkeypatch):
    snapshot, requests = tmp_path / "snapshots" / "c0ffee", []
    save_with_quantized_layers(original, snapshot, AWQ)
    save_as_gguf(original, snapshot / "m.gguf")

    def download(repository, file, revision):
        requests.append((file, revision))
        return snapshot / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    checkpoint = open_checkpoint("hf://o/r/m.gguf")
    assert checkpoint.address == checkpoint.params["weights"] == "hf://o/r@c0ffee/m.gguf"
    layer = read("hf://o/r/model.safetensors", key="model.layers.0.mlp.up_proj.weight")
    assert layer.shape == (96, 64)
    assert requests[-2:] == [("model.safetensors", None), ("config.json", "c0ffee")]
