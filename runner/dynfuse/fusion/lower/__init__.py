"""Operators become nodes, with their views inlined and their memory orders chosen."""
