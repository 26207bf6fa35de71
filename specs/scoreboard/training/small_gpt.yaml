description: Trains a GPT of the size that is usual for characters, on one random batch.
include: [gpt2.yaml]
params: {batch: 64, length: 256, layers: 6, heads: 6, vocabulary: 128}
steps: 200
train: {loss: loss, optimizer: adamw, lr: 3e-4}
