description: An eighth of the chain.
include: [../chain.yaml]
params: {rows: 2048}
