"""ONNX's standard interface to dynfuse. It needs the `onnx` extra."""

from dynfuse.onnx.backend import Backend

__all__ = ["Backend"]
