description: Causal attention with wide heads.
include: [../attention.yaml]
params: {head_size: 128, causal: true}
