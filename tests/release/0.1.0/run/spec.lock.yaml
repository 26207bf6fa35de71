# Run this file to repeat the run that wrote it.
version: 1
name: model
seed: 0
params: {rows: 4}
options: {fuse: true, tf32: false}
tensors:
  x:
    shape: [$rows, 16]
    data: {random: normal}
  bias:
    shape: [16]
    dtype: f32
    constant: true
    data: {file: ../bias.npy}
  scores: {materialize: true}
  y: {memory: core}
operators:
- scores = x * 0.5 + bias
- y = softmax(scores)
expect: {reference: true}
lock:
  version: 1
  release: 0.1.0
  inputs:
    bias: 5e491bbe8a073c922f78b50e60458ba6a2a27c3cfb0646d31b1c2e5a6c3446c9
    x: 6f4d49f21527cd3563f486edddb6b35bc3be008e8cabb2d0c13264674dd3d112
  revisions: {}
  device: AMD EPYC
  driver: Intel(R) OpenCL 2026.22.11.0.18_160000.xmain-hotfix
  target: portable
  kernels:
    5eaba8cc9e9bf929: {threads: 256, vectors: 1, width: 4}
    8715278b03efb00a: {parts: 4, slots: 64, splits: 1}
