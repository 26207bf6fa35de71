"""Maps: kernels in which each result is computed by itself, with no reduction."""
