description: Scale, mask and softmax, as one kernel.

tensors:
  scores: {data: {values: [[1, 2, 3, 4], [4, 3, 2, 1]]}}
  allowed: {dtype: bool, data: {values: [true, true, true, false]}}
  probabilities: {memory: core}

operators:
  - probabilities = softmax(where(allowed, scores * log(2), -inf), axis=-1)

expect:
  max_kernels: 1
  tensors:
    probabilities: {values: [[1 / 7, 2 / 7, 4 / 7, 0], [4 / 7, 2 / 7, 1 / 7, 0]]}
