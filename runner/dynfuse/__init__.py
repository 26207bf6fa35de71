"""dynfuse: a tensor-fusion compiler driven by YAML."""

from importlib import import_module
from typing import TYPE_CHECKING

from dynfuse.errors import DeviceError, DynfuseError, SpecError

if TYPE_CHECKING:
    from dynfuse.models.language_model import LanguageModel
    from dynfuse.pipeline.api import Binding, Loop, Pipeline, compile, run_reference

__all__ = [
    "Binding",
    "DeviceError",
    "DynfuseError",
    "LanguageModel",
    "Loop",
    "Pipeline",
    "SpecError",
    "compile",
    "run_reference",
]


def __getattr__(name: str) -> object:
    # pytest imports this package at every start, so NumPy and OpenCL wait until they are needed.
    if name in ("onnx", "torch"):
        return import_module(f"dynfuse.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'dynfuse' has no attribute '{name}'")
    module = "dynfuse.models.language_model" if name == "LanguageModel" else "dynfuse.pipeline.api"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return __all__
