"""ONNX models as specs. `walk` gives each node to its converter, which adds calls of operators to a trace."""

from importlib.util import find_spec

from dynfuse.errors import SpecError


def require_onnx() -> None:
    if not find_spec("onnx"):
        raise SpecError("ONNX models need the onnx extra: pip install 'dynfuse[onnx]'")
