description: Attention with heads of 256.
include: [../attention.yaml]
params: {batch: 4, heads: 4, length: 3072, head_size: 256}
