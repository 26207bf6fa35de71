"""SmolLM2-135M-Instruct (Hugging Face, Apache 2.0), the default model of llama.yaml."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from dynfuse.ir.dtypes import Array

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch() -> Path:
    """The folder with its config.json, tokenizer.json and model.safetensors."""
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        path = Path(hf_hub_download(_REPOSITORY, name))
    return path.parent


def read_weights(folder: Path) -> dict[str, Array]:
    return {name: array.astype(np.float32) for name, array in load_file(folder / "model.safetensors").items()}
