description: Softmax over very long rows. Widely spread scores keep its results within f16's range.
include: [../softmax.yaml]
params: {rows: 8, columns: 131072, spread: 64}
