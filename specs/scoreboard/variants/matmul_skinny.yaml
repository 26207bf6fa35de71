description: A product of eight rows, bound by memory.
include: [../matmul_f16.yaml]
params: {m: 8}
