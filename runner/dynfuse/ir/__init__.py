"""The compiler's vocabulary: dtypes, indices with bounds, scalar expressions, and nodes made of them."""
