description: Attention in f32.
include: [../attention.yaml]
params: {batch: 2, heads: 16, length: 1536, precision: f32}
