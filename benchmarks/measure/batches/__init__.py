"""Measures batched generation."""
