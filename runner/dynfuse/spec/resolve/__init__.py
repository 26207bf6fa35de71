"""Settles a spec's includes, params, shapes and data, and builds its graph."""
