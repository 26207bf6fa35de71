# Run this file to repeat the run that wrote it.
version: 1
name: model
seed: 0
params: {rows: 1}
options: {fuse: true, tf32: false}
tensors:
  x:
    shape: [$rows, 16]
    data: {random: normal}
  bias:
    shape: [16]
    dtype: f32
    constant: true
    data: {file: ../../../bias.npy}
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
    x: a85d9e5b245362bc316efe2fc2d2ed40a27cb571f19b177378fef4430adb6c3b
  revisions: {}
  device: AMD EPYC
  driver: Intel(R) OpenCL 2026.22.11.0.18_160000.xmain-hotfix
  target: cpu
  kernels:
    0d83f3c931fd019b: {width: 16, threads: 1, vectors: 1}
    67a515a13c2d6885: {parts: 1, slots: 1, splits: 1}
