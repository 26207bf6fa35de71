"""Expands formulas and calls of blocks into the operations of a graph."""
