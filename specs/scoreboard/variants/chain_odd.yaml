description: The chain on prime sizes, so that no row is aligned.
include: [../chain.yaml]
params: {rows: 16381, columns: 4093}
