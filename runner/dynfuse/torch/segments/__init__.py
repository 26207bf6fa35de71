"""What happens when a segment is called: it becomes a spec, which runs on PyTorch's tensors."""
