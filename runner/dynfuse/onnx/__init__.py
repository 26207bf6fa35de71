"""ONNX models as specs. `Backend` is the public name here; it needs the `onnx` extra.

`walk` gives each node of a model to its converter, which adds calls of dynfuse's operators to a `Program`.
The program folds shape arithmetic as it grows, and `formulas` then writes what is left as a spec.
"""

from dynfuse.onnx.backend import Backend

__all__ = ["Backend"]
