"""Kernels in order, with the memory that they use."""

from dynfuse.plan.planner import Planner

__all__ = ["Planner"]
