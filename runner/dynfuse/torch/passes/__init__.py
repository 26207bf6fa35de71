"""Passes over the graphs that PyTorch traces, before they are cut into segments."""
