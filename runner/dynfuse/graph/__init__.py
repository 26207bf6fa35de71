"""Operators and tensors, checked and put together as a typed, acyclic graph."""

from dynfuse.graph.builder import MAX_RANK, GraphBuilder
from dynfuse.graph.model import Graph, Number, Operation, Stage

__all__ = ["MAX_RANK", "Graph", "GraphBuilder", "Number", "Operation", "Stage"]
