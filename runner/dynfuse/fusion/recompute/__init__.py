"""Cheap values are computed again by their readers, so that they need not be stored."""
