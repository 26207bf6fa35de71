description: The encoder of all-MiniLM-L6-v2 on one passage, with random weights.
include: [../bert_b32.yaml]
params: {batch: 1, layers: 6, head_size: 32, precision: f32}
