"""Row kernels: reductions, with whatever is computed from them and beside them."""
