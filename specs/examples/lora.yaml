description: >
  Fine-tunes SmolLM2-135M-Instruct (Hugging Face, Apache 2.0) on a text, by training the adapters of lora_model.yaml. The
  default is Lewis Carroll's "Alice's Adventures in Wonderland" (public domain); for another, add --input tokens=FILE.txt.
  It needs the hub and text extras.
include: lora_model.yaml
params: {steps: 50, batch: 2, length: 128, rate: 0.001, precision: f32}
steps: $steps
batches: {of: [tokens], size: $batch, shuffle: true, validation: 0.05}
train: {loss: loss, optimizer: adamw, lr: $rate, weight_decay: 0}

tensors:
  tokens: {data: {file: alice.txt, tokenizer: $model/tokenizer.json, window: $length}}
  # Each window starts at position 0, and nothing is generated.
  position: {shape: [], dtype: i64, constant: true, data: {fill: 0}}
  token: {memory: auxiliary}
  loss: {metric: min}

blocks:
  # A window is read whole, so there is no cache.
  attend:
    inputs: [q, k, v]
    operators: ['y = attention(q, k, v, causal=true)']
    output: y

operators:
  - scores = linear(rms_norm(hidden[:, :-1], "model.norm.weight", eps=$eps), table)
  - loss = mean(cross_entropy(scores, tokens[:, 1:]))
