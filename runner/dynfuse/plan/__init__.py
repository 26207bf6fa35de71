"""Kernels in order, with the memory that they use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dynfuse.plan.planner import Planner

__all__ = ["Planner"]


def __getattr__(name: str) -> object:
    # A plan from the cache needs neither fusion nor the kernels' families, which are slow to import.
    if name not in __all__:
        raise AttributeError(f"module 'dynfuse.plan' has no attribute '{name}'")
    return getattr(import_module("dynfuse.plan.planner"), name)
