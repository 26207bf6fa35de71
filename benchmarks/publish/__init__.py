"""Writes the stored results into docs/performance.md."""
