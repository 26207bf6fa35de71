"""Reads specs: YAML or a mapping becomes a document, then a definition, then a spec with a graph."""

from dynfuse.spec.language.document import Document, Header, SpecSource, read_document, read_value
from dynfuse.spec.resolve.definition import Definition
from dynfuse.spec.resolve.inputs import UnboundError
from dynfuse.spec.resolve.spec import Spec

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
