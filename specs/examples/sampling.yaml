description: >
  llama.yaml, with each token drawn at random on the device: at a temperature, and from the fewest tokens whose
  probabilities add up to top_p. Each seed gives another text. It needs the hub and text extras.
include: llama.yaml
params: {prompt: Once upon a time, new_tokens: 64, temperature: 0.8, top_p: 0.9, seed: 0}
seed: $seed
buckets: {length: [4, 16, 64, 256, 1024]}
steps: {count: $new_tokens, until: ended}

tensors:
  # The drawn token is fed back and shown, in place of the likeliest.
  tokens: {shape: [1, $length], dtype: i64, data: {text: $prompt, tokenizer: $model/tokenizer.json}, next: drawn}
  token: {memory: auxiliary}
  drawn: {record: true, show: {text: $model/tokenizer.json}}

operators:
  - scores, candidates = sort(logits, descending=true)
  - chances = softmax(cast(scores, to=f32) / maximum($temperature, 1e-6))
  - totals = cumsum(chances)
  - nucleus = max(where(totals - chances < $top_p, totals, 0))
  - rank = argmax(totals >= nucleus * random_uniform(position, shape=[]), axis=-1, keepdims=true)
  - drawn = gather_elements(candidates, rank, axis=-1)
  - ended = drawn == $end_token
