# Small enough to run, with kernels whose candidates are the same on every device.
params: {rows: 4}
tensors:
  x: {shape: [$rows, 16], data: {random: normal}}
  bias: {constant: true, data: {file: bias.npy}}
  scores: {materialize: true}
  y: {memory: core}
operators:
  - scores = x * 0.5 + bias
  - y = softmax(scores)
expect: {reference: true}
