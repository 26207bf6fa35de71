"""The operators. Each is one class, in the module of its family; defining it there registers it."""

from dynfuse.ops.base import Operator, as_tuple
from dynfuse.ops.registry import OPERATORS

__all__ = ["OPERATORS", "Operator", "as_tuple"]
