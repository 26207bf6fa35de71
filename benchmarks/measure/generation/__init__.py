"""Measurements of text generation with specs/examples/llama.yaml."""
