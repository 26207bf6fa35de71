description: Attention for one query of each sequence, with four heads to a key head.
include: [decode_long.yaml]
params: {batch: 4, heads: 32, key_heads: 8, length: 2048}
