# Run this file to repeat the run that wrote it.
version: 1
name: model
seed: 0
params: {rows: 2}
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
    x: 18a48da398f0e255ae25d76b727be6c2bd26bf8721e2efbde9c0740c64e67b0c
  revisions: {}
  device: AMD EPYC
  driver: Intel(R) OpenCL 2026.22.11.0.18_160000.xmain-hotfix
  target: cpu
  kernels:
    357ba76c7f6158ba: {width: 16, threads: 1, vectors: 1}
    79203df4faf93ddf: {parts: 1, slots: 1, splits: 1}
