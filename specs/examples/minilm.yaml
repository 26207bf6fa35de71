description: >
  Sentence embeddings from all-MiniLM-L6-v2 (Sentence Transformers, Apache 2.0; ONNX export by Xenova), with
  the masking, pooling and normalisation written here. It needs the hub and onnx extras. minilm.py feeds it text.
include: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
params: {batch_size: 3, sequence_length: 9}

tensors:
  input_ids:
    shape: [$batch_size, $sequence_length]
    dtype: i64
    data:
      values:
        - [101, 1037, 4937, 25126, 2006, 1996, 10682, 1012, 102]  # A cat sleeps on the sofa.
        - [101, 1996, 18401, 2003, 2635, 1037, 18996, 1012, 102]  # The kitten is taking a nap.
        - [101, 3037, 6165, 3123, 2153, 1012, 102, 0, 0]  # Interest rates rose again.
  # The model's other inputs and its output are now in the middle of the graph.
  attention_mask: {memory: auxiliary}
  token_type_ids: {memory: auxiliary}
  last_hidden_state: {memory: auxiliary}
  embeddings: {memory: core}
  similarity: {memory: core}

operators:
  - is_token = input_ids != 0
  - attention_mask = cast(is_token, to=i64)
  - token_type_ids = input_ids * 0
  - weights = cast(is_token, to=f32)[..., None]
  - pooled = sum(last_hidden_state * weights, axis=1) / sum(weights, axis=1)
  - embeddings = pooled / l2_norm(pooled, axis=-1, keepdims=true)
  - similarity = matmul(embeddings, embeddings, transpose_b=true)

expect:
  max_kernels: 50
  tensors:
    # As ONNX Runtime gives them.
    similarity: {values: [[1.0, 0.6588, -0.0143], [0.6588, 1.0, -0.0229], [-0.0143, -0.0229, 1.0]], atol: 1e-4}
