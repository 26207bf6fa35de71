"""FlashAttention's backward pass, in one kernel for the queries and one for the keys and values."""
