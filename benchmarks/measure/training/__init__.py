"""Times whole training steps, and checks that they learn as PyTorch's do."""
