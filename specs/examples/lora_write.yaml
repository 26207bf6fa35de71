description: Continues a prompt with the adapters that lora.yaml has trained. Set trained to the folder of that run.
include: lora_model.yaml
params: {trained: null, prompt: The Rabbit looked at her and, new_tokens: 64}
weights: {file: $trained/weights.safetensors, strict: true}
buckets: {length: [4, 16, 64, 256, 1024]}
steps: {count: $new_tokens, until: finished}
