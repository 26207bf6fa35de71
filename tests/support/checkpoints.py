"""Tiny random checkpoints, as transformers writes them, and what transformers computes from them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.support.byte_tokenizer import END, save_byte_tokenizer

START = END + 1
VOCABULARY = 288
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)

_LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
#: By `model_type`. Windows are short, so that a test's prompts reach past them.
CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 20},
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 32},
    "qwen3_moe": _LLAMA
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma3_text": _LLAMA
    | {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 512},
}


def save_checkpoint(folder, family="llama", *, dtype=torch.float32, shard_size="1GB", **settings):
    """Returns the folder. `settings` go into its config. A token is a byte, `START` or `END`."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **tokens | CONFIGS[family] | settings)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return Path(folder)


def randomized(model):
    """transformers starts biases at 0 and norms at 1, which would hide a mistake in reading them."""
    generator = torch.Generator().manual_seed(0)
    unit = 0 if model.config.model_type.startswith("gemma") else 1  # Its norms add the 1 themselves.
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data = unit + 0.2 * noise if is_scale else noise * weight.shape[-1] ** -0.5
    return model


def save_tokenizer(folder):
    path = save_byte_tokenizer(Path(folder) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_special_tokens(["<start>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<start> $A", special_tokens=[("<start>", START)]
    )
    tokenizer.save(str(path))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<start>", "eos_token": "<end>"}
    path.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    path.with_name("chat_template.jinja").write_text(TEMPLATE)


def log_probabilities(folder, tokens):
    """transformers' own, in f32, for the token that follows each of `tokens`: [len(tokens), vocabulary]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.from_numpy(np.array([tokens]))).logits[0].log_softmax(-1).numpy()


def edit_json(path, **changes):
    """`...` removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
