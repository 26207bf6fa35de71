description: The best experts for each token.
include: [top_k_vocabulary.yaml]
params: {rows: 4096, columns: 256, top: 8}
