"""Writes a Llama checkpoint as GGUF, and times it with llama.cpp's llama-bench."""

import json
import statistics
import subprocess
from pathlib import Path

import gguf

from benchmarks.measure.generation.smollm import read_weights
from dynfuse.ir.dtypes import Array

#: llama.cpp's formats, by their bits. The last two have a scale for each 32 weights, as `quantized` has.
FORMATS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}


def write_gguf(folder: Path, format_name: str, path: Path) -> None:
    """Every matrix takes the format, the table of embeddings too."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format_name}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, folder / "tokenizer.json")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in read_weights(folder).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = with_pairs_adjacent(weight, head_size)
        kind = gguf.GGMLQuantizationType[format_name if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_pairs_adjacent(weight: Array, head_size: int) -> Array:
    """transformers rotates a head's element `i` with `i + head_size / 2`; llama.cpp rotates neighbours."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, path: Path) -> None:
    """llama-bench needs only its size. With the rest, llama.cpp's text shows that the file is right."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["merges"]]
    )


def bench(program: str, model: Path, threads: int, tokens: int, samples: int) -> tuple[float, str]:
    """The median tokens a second from an empty cache, by the faster of its two attentions, and its commit."""
    options = {
        "--model": model,
        "--threads": threads,
        "--n-gpu-layers": 0,
        "--n-prompt": 0,
        "--n-gen": tokens,
        "--repetitions": samples,
        "--flash-attn": "0,1",
        "--output": "json",
    }
    command = [program, *(str(part) for option in options.items() for part in option)]
    runs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return max(statistics.median(run["samples_ts"]) for run in runs), runs[0]["build_commit"]
