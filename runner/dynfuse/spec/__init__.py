"""Reads specs: YAML or a mapping becomes a document, then a definition, then a spec with a graph."""

from dynfuse.spec.definition import Definition
from dynfuse.spec.document import Document, Header, SpecSource, read_document, read_value
from dynfuse.spec.resolved import Spec
from dynfuse.spec.tensors import UnboundError

__all__ = [
    "Definition",
    "Document",
    "Header",
    "Spec",
    "SpecSource",
    "UnboundError",
    "read_document",
    "read_value",
]
