"""YAML text to nodes that know their place in the file, and plain data back to text."""
