"""ONNX models as specs. `walk` gives each node to its converter, which adds calls of operators to a trace."""
