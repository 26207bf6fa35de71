"""Products of a few vectors with large matrices."""
