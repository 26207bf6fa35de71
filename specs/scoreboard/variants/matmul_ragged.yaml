description: A product that no tile divides.
include: [../matmul_f16.yaml]
params: {m: 4000, n: 3000, k: 1000}
