description: The loss of llama.yaml's model on each token of one window of text but the first.
include: [../../../specs/examples/llama.yaml]
tensors:
  tokens: {shape: [1, $length], dtype: i64}
  token: {memory: auxiliary}
  losses: {dtype: f32}
operators:
  - scores = cast(linear(rms_norm(hidden[0, :-1], "model.norm.weight"), table), to=f32)
  - losses = -gather_elements(softmax(scores, log=true), tokens[0, 1:, None], axis=1)
