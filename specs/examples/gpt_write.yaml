description: Continues a prompt with the GPT that gpt.yaml has trained. Set trained to the folder of that run.
include: gpt.yaml
params: {trained: null, prompt: 'Alice ', new_bytes: 500, temperature: 0.7, seed: 0}
seed: $seed
weights: {file: $trained/weights.safetensors, strict: true}
steps: $new_bytes

tensors:
  written: {data: {text: $prompt, tokenizer: bytes}, next: longer}
  text: {memory: auxiliary}
  loss: {memory: auxiliary}
  drawn: {record: true, show: {text: bytes}}

operators:
  # The model has learnt to predict from up to length - 1 bytes. Spaces come before a shorter prompt.
  - text = pad(written, pads=[[0, 0], [$length, 0]], value=32)[:, 1 - $length :]
  # With this noise, each byte is the greatest just as often as the softmax says.
  - noise = -log(-log(random_uniform(step, shape=[256])))
  - drawn = argmax(logits[:, -1] + $temperature * noise, axis=-1, keepdims=true)
  - longer = concat(text, drawn, axis=1)
