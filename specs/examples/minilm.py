"""Embeds sentences with minilm.yaml: python minilm.py "One sentence." "Another one."

It needs the hub and onnx extras, and the tokenizers package.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import dynfuse

SENTENCES = ["A cat sleeps on the sofa.", "The kitten is taking a nap.", "Interest rates rose again."]


def embed(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(sentences)])
    return dynfuse.compile(Path(__file__).with_suffix(".yaml")).run({"input_ids": ids})


if __name__ == "__main__":
    sentences = sys.argv[1:] or SENTENCES
    for sentence, row in zip(sentences, embed(sentences)["similarity"], strict=True):
        print(*(f"{cosine:5.2f}" for cosine in row), sentence)
