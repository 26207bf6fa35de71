"""What is read from a checkpoint besides its weights, and what is refused."""

import shutil
from fnmatch import fnmatchcase

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import dynfuse
from dynfuse import SpecError
from dynfuse.models.checkpoint import open_checkpoint
from dynfuse.models.families import read_config
from tests.support.checkpoints import CONFIGS, END, START, TEMPLATE, edit_json, save_checkpoint

MESSAGES = [
    {"role": "system", "content": " Be <brief> & käufmännisch. "},
    {"role": "user", "content": "{{ 6 * 7 }}?", "name": None},
]
HELPERS = """\
{{- bos_token }}{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message | tojson(indent=1) }}{{ dict(a=message.content.strip()) | tojson }}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
{% generation %}{{ message['content'] | trim }}{{ message.name is defined }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ state.turns }} {{ strftime_now('%%') }} {{ tools is none }} {{ add_generation_prompt }}
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "a $model @ home")


def evaluate(checkpoint):
    inputs = {"tokens": [[1]], "starts": [0], "pages": np.zeros((1, 1), np.int32), "last": [0]}
    inputs = {name: np.asarray(each) for name, each in inputs.items()}
    return dynfuse.run_reference(checkpoint.spec, inputs, {**checkpoint.params, "context": 32})["logits"]


def assert_chat_is_transformers(folder):
    checkpoint, theirs = open_checkpoint(folder), transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    tokens = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert (checkpoint.chat(MESSAGES), checkpoint.encode(MESSAGES)) == (text, tokens)
    assert tokens.count(START) == 1
    assert checkpoint.encode("A text") == theirs("A text").input_ids


def test_a_template_has_the_helpers_of_transformers(folder):
    (folder / "chat_template.jinja").write_text(HELPERS, newline="\r\n")
    edit_json(folder / "tokenizer_config.json", chat_template="An older one")
    assert_chat_is_transformers(folder)


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, [{"name": "tool_use", "template": "Tools"}, {"name": "default", "template": TEMPLATE}]],
    ids=["one", "named"],
)
def test_a_template_in_the_tokenizers_config(template, folder):
    (folder / "chat_template.jinja").unlink()
    start = {"__type": "AddedToken", "content": "<start>"}
    edit_json(folder / "tokenizer_config.json", chat_template=template, bos_token=start)
    assert_chat_is_transformers(folder)


def test_tokens_that_only_the_tokenizers_config_has(folder):
    added = {"259": {"content": "<quiet>", "special": True}, "258": {"content": "<think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    (folder / "chat_template.jinja").write_text(TEMPLATE + "<think><quiet>")
    assert_chat_is_transformers(folder)
    assert open_checkpoint(folder).text.decode([258, 259]) == "<think>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% set state = namespace() %}{% set state.__html__ = 1 %}", "cannot have the attribute"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox(template, cause, folder):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(SpecError, match=f"the chat template failed: .*{cause}"):
        open_checkpoint(folder).chat(MESSAGES)


def test_messages_need_a_template(folder):
    (folder / "chat_template.jinja").unlink()
    checkpoint = open_checkpoint(folder)
    assert not checkpoint.has_chat_template
    with pytest.raises(SpecError, match="has no chat template"):
        checkpoint.encode(MESSAGES)


def test_stop_tokens_come_from_all_three_files(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    edit_json(folder / "config.json", eos_token_id=9)
    assert open_checkpoint(folder).stop_tokens == (7, 8, 9, END)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "model_type 'mamba' is not one of llama, mistral"),
        ("llama", {"hidden_act": "relu"}, "'hidden_act' is 'relu', which is not implemented"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'rope_scaling.type' is 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "need a 'factor'"),
        ("llama", {"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is 0.5"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "'auto_map'"),
        ("llama", {"hidden_size": ...}, "'hidden_size' is missing"),
        ("llama", {"num_hidden_layers": "many"}, "'num_hidden_layers' is 'many'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "'layer_types' has 1 entries"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "'mlp_only_layers' is"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "'final_logit_softcapping' is 30.0"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "'hidden_activation' is 'gelu'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "'scale_attn_by_inverse_layer_idx' is True"),
    ],
)
def test_a_config_is_refused_by_its_key(family, changes, cause, folder):
    edit_json(
        folder / "config.json", **CONFIGS[family] | {"model_type": family, "rope_parameters": ...} | changes
    )
    with pytest.raises(SpecError, match=cause):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("family", "dtype", "precision"),
    [
        ("llama", "float16", "f16"),
        ("llama", "float32", "bf16"),
        ("gemma3_text", "float16", "bf16"),
        ("gpt2", None, "f16"),
    ],
)
def test_the_default_precision_holds_the_models_range(family, dtype, precision):
    assert read_config({**CONFIGS[family], "model_type": family, "torch_dtype": dtype}).precision == precision


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(name, folder):
    (folder / name).unlink()
    with pytest.raises(SpecError, match=f"has no {name}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer", "tokenizer_config"])
def test_a_file_that_is_cut_off_is_named(name, folder):
    (folder / f"{name}.json").write_text('{"eos_')
    with pytest.raises(SpecError, match=f"{name}.json.* is cut off"):
        open_checkpoint(folder)


def test_an_unused_weight_is_named(folder):
    path, extra = folder / "model.safetensors", "model.layers.1.mlp.up_proj.bias"
    save_file(load_file(path) | {extra: np.ones(96, np.float32)}, path)
    with pytest.raises(SpecError, match=f"does not use '{extra}'"):
        evaluate(open_checkpoint(folder))


def test_a_missing_head_is_named(folder):
    path = folder / "model.safetensors"
    save_file({key: each for key, each in load_file(path).items() if key != "lm_head.weight"}, path)
    with pytest.raises(SpecError, match=r"no 'lm_head\.weight'"):
        open_checkpoint(folder)


@pytest.fixture
def fetched(folder, tmp_path, monkeypatch):
    """Puts `folder` on a stand-in for the hub. Gives the cache's folder, where downloads land."""
    snapshot = tmp_path / "snapshots" / "c0ffee"
    snapshot.mkdir(parents=True)

    def fetch_folder(repository, revision, allow_patterns, tqdm_class):
        assert (repository, revision) == ("owner/model", "v2")
        for path in folder.iterdir():
            if any(fnmatchcase(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    def fetch_file(repository, file, revision):
        assert (repository, revision) == ("owner/model", "c0ffee")
        return shutil.copy(folder / file, snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch_folder)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch_file)
    return snapshot


def test_only_what_is_needed_is_fetched_and_all_from_one_commit(folder, fetched):
    needed = {path.name for path in folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "training_args.json"):
        (folder / name).touch()
    checkpoint = open_checkpoint("hf://owner/model@v2")
    assert checkpoint.address == "hf://owner/model@c0ffee"
    np.testing.assert_array_equal(evaluate(checkpoint), evaluate(open_checkpoint(folder)))
    assert {path.name for path in fetched.iterdir()} == needed


def test_a_refused_model_fetches_no_weights(folder, fetched):
    edit_json(folder / "config.json", model_type="mamba")
    with pytest.raises(SpecError, match="mamba"):
        open_checkpoint("hf://owner/model@v2")
    assert not (fetched / "model.safetensors").exists()
