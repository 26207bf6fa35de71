"""Nodes are gathered into groups, and some groups into larger ones."""
