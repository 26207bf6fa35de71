"""Contractions: matrix products, and convolutions as products with an im2col index map."""
