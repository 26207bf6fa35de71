description: BERT-base's encoder on one sentence, where launches and reading the weights set the time.
include: [bert_b32.yaml]
params: {batch: 1}
